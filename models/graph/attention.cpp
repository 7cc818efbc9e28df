// The unit graph's layers of attention and RoPE.
#include <algorithm>
#include <array>
#include <cmath>

#include "models/unit_graph.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// The queries or the keys within q | k | v, where each of their heads is normalised before RoPE.
struct NormedHeads {
  Tensor within(const Tensor& qkv) const { return qkv.column_range(first_column, heads * head_size); }
  // The norm takes each head as a row of its own.
  Tensor by_token(const Tensor& dense) const { return dense.reshaped(dense.rows, heads * head_size); }
  Tensor by_head(const Tensor& dense) const { return dense.reshaped(dense.rows * heads, head_size); }
  Tensor statistics_in(const Frame& f) const { return f[statistics].reshaped(f[statistics].rows * heads, 2); }

  // `spare` is a dense value that is at least as wide as these heads.
  void forward(const Frame& f, Value qkv, Value spare, const Rope& rope) const {
    f.pass.kernels.convert(f[in], within(f[qkv]));
    norm.forward(f.pass, by_head(f[spare]), statistics_in(f), by_head(f[in]));
    f.pass.kernels.rotate(within(f[qkv]), by_token(f[spare]), rope, /*backward=*/false);
  }
  void backward(const Frame& f, Value gradient, Value spare, const Rope& rope) const {
    f.pass.kernels.rotate(by_token(f[spare]), within(f[gradient]), rope, /*backward=*/true);
    norm.backward(f.pass, by_head(f[spare]), by_head(f[spare]), by_head(f[in]), statistics_in(f), {});
    f.pass.kernels.convert(within(f[gradient]), by_token(f[spare]));
  }

  LayerNorm norm;
  int64_t first_column, heads, head_size;
  Value in, statistics;
};

Layer plain_rope(Value qkv, int64_t columns, const std::vector<float>& frequencies) {
  const auto rotation_of = [=](Value value, bool backward) {
    return Step{.reads = {value}, .writes = {value}, .call = [=](const Frame& f) {
                  const Tensor without_v = f[value].column_range(0, columns);
                  f.pass.kernels.rotate(without_v, without_v, {f.pass.batch.positions, frequencies}, backward);
                }};
  };
  return {.forward = rotation_of(qkv, /*backward=*/false),
          .backward = [=](Backward& b) { b.add(rotation_of(b.own_gradient_of(qkv), /*backward=*/true)); }};
}

Layer normed_rope(Value qkv, const NormedHeads& q, const NormedHeads& k, Value spare,
                  const std::vector<float>& frequencies) {
  const auto forward = [=](const Frame& f) {
    for (const NormedHeads& part : {q, k}) part.forward(f, qkv, spare, {f.pass.batch.positions, frequencies});
  };
  const auto backward = [=](Backward& b) {
    const Value gradient = b.own_gradient_of(qkv);
    const Value own_spare = b.make_like(spare);
    b.add({.reads = {gradient, q.in, q.statistics, k.in, k.statistics},
           .writes = {gradient, own_spare},
           .call = [=](const Frame& f) {
             for (const NormedHeads& part : {q, k})
               part.backward(f, gradient, own_spare, {f.pass.batch.positions, frequencies});
           }});
  };
  return {.forward = {.reads = {qkv}, .writes = {qkv, q.in, q.statistics, k.in, k.statistics, spare}, .call = forward},
          .backward = backward};
}

int64_t head_size_of(int64_t qkv_width, int64_t heads, int64_t key_heads) {
  expect(heads % key_heads == 0 && qkv_width % (heads + 2 * key_heads) == 0,
         "q | k | v does not divide into its heads");
  return qkv_width / (heads + 2 * key_heads);
}

// The number of keys that a query sees, on average over a row.
double mean_keys(const AttentionOptions& options, int64_t row_length) {
  if (!options.causal) return static_cast<double>(row_length);
  const int64_t window = options.window > 0 ? std::min(options.window, row_length) : row_length;
  return static_cast<double>(window * (2 * row_length - window)) / static_cast<double>(2 * row_length);
}

}  // namespace

Value UnitGraph::rope(Value qkv, const RopeOptions& options) {
  const int64_t head_size = head_size_of(width_of(qkv), options.heads, options.key_heads);
  expect(2 * std::ssize(options.frequencies) == head_size, "RoPE needs a frequency for each pair of a head");
  expect(!list_.layers.empty() && list_.layers.back().forward.writes == std::vector{qkv} &&
             list_.layers.back().rebuilt_from == Recompute::products,
         "RoPE does not follow the linear layer that makes its input");
  Layer layer = plain_rope(qkv, (options.heads + options.key_heads) * head_size, options.frequencies);
  if (options.norms) {
    const NormOptions& norm = options.norms->options;
    const auto normed = [&](const std::string& name, int64_t first_column, int64_t heads) {
      return NormedHeads{parameters_.norm(name, head_size, norm.epsilon, norm.rms),
                         first_column,
                         heads,
                         head_size,
                         make(heads * head_size),
                         make(2 * heads, /*fp32=*/true)};
    };
    const NormedHeads q = normed(options.norms->query_name, 0, options.heads);
    const NormedHeads k = normed(options.norms->key_name, options.heads * head_size, options.key_heads);
    layer = normed_rope(qkv, q, k, make(options.heads * head_size), options.frequencies);
    layer.parameters = parameters_since(q.norm.first);
  }
  layer.rebuilt_from = Recompute::products;  // with the linear layer, whose output it overwrites
  layer.tileable = false;
  list_.layers.push_back(std::move(layer));
  return qkv;
}

Value UnitGraph::attention(Value qkv, const AttentionOptions& options) {
  const int64_t head_size = head_size_of(width_of(qkv), options.heads, options.key_heads);
  const int64_t group = options.heads / options.key_heads;
  // The back end sizes its workspace by these.
  Model& model = parameters_.model;
  model.head_size = std::max(model.head_size, head_size);
  model.heads = std::max(model.heads, options.heads);
  model.head_group = std::max(model.head_group, group);

  const auto scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(head_size)));
  const auto attention_in = [=](const Pass& pass) {
    return Attention{pass.batch.row_offsets, options.heads, scale, options.dropout.in(pass), group,
                     options.window,         options.causal};
  };
  const int64_t width = options.heads * head_size;
  const Value y = make(width);
  const Value log_sums = make(options.heads, /*fp32=*/true);
  const auto forward = [=](const Frame& f) { attend(f.pass, f[y], f[log_sums], f[qkv], attention_in(f.pass)); };
  const auto flops = [=](int64_t row_length) {
    return 4 * static_cast<double>(width) * mean_keys(options, row_length);
  };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value dqkv = b.make_like(qkv);
    b.add({.reads = {dy, y, log_sums, qkv},
           .writes = {dqkv},
           .call =
               [=](const Frame& f) {
                 f.pass.kernels.attend_backward(f[dqkv], f[dy], f[y], f[log_sums], f[qkv], attention_in(f.pass));
               },
           .flops = [=](int64_t row_length) { return 2 * flops(row_length); }});
    b.add_gradient(qkv, dqkv);
  };
  list_.layers.push_back({{.reads = {qkv}, .writes = {y, log_sums}, .call = forward, .flops = flops},
                          Recompute::block,
                          backward,
                          {},
                          /*tileable=*/false});
  return y;
}

}  // namespace shardwise
