// The unit graph's layers of attention and RoPE.
#include <algorithm>
#include <array>
#include <cmath>

#include "models/graph/key_value_cache.h"
#include "models/graph/parts.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// Applies RoPE to heads of one size.
struct Rotator {
  bool is_long(const MicroBatch& batch, size_t row) const {
    return rotation.short_context > 0 &&
           batch.cached_tokens + batch.row_offsets[row + 1] - batch.row_offsets[row] > rotation.short_context;
  }

  // Each row's own length chooses its frequencies, so no result depends on what else is in its micro-batch.
  void operator()(const Pass& pass, const Tensor& out, const Tensor& in, bool backward) const {
    if (rotation.frequencies.empty()) return pass.kernels.convert(out, in);  // for QK-norm alone
    const MicroBatch& batch = pass.batch;
    for (size_t row = 0, end = 1; end < batch.row_offsets.size(); ++end) {
      if (end + 1 < batch.row_offsets.size() && is_long(batch, end) == is_long(batch, row)) continue;
      const int64_t first = batch.row_offsets[row];
      const int64_t count = batch.row_offsets[end] - first;
      const Rope rope{batch.positions.row_range(first, count),
                      is_long(batch, row) ? rotation.long_frequencies : rotation.frequencies, rotation.scale,
                      head_size};
      if (count > 0) pass.kernels.rotate(out.row_range(first, count), in.row_range(first, count), rope, backward);
      row = end;
    }
  }

  Rotation rotation;
  int64_t head_size;
};

// The queries or the keys within q | k | v, where each of their heads is normalised before RoPE. A norm across heads
// counts them as one.
struct NormedHeads {
  Tensor within(const Tensor& qkv) const { return qkv.column_range(first_column, heads * head_size); }
  // The norm takes each head as a row of its own.
  Tensor by_token(const Tensor& dense) const { return dense.reshaped(dense.rows, heads * head_size); }
  Tensor by_head(const Tensor& dense) const { return dense.reshaped(dense.rows * heads, head_size); }
  Tensor statistics_in(const Frame& f) const { return f[statistics].reshaped(f[statistics].rows * heads, 2); }

  // `spare` is a dense value that is at least as wide as these heads.
  void forward(const Frame& f, Value qkv, Value spare, const Rotator& rotate) const {
    f.pass.kernels.convert(f[in], within(f[qkv]));
    norm.forward(f.pass, by_head(f[spare]), statistics_in(f), by_head(f[in]));
    rotate(f.pass, within(f[qkv]), by_token(f[spare]), /*backward=*/false);
  }
  void backward(const Frame& f, Value gradient, Value spare, const Rotator& rotate) const {
    rotate(f.pass, by_token(f[spare]), within(f[gradient]), /*backward=*/true);
    norm.backward(f.pass, by_head(f[spare]), by_head(f[spare]), by_head(f[in]), statistics_in(f), {});
    f.pass.kernels.convert(within(f[gradient]), by_token(f[spare]));
  }

  LayerNorm norm;
  int64_t first_column, heads, head_size;
  Value in, statistics;
};

Node plain_rope(Value qkv, int64_t columns, const Rotator& rotate) {
  const auto rotation_of = [=](Value value, bool backward) {
    return Step{.reads = {value}, .writes = {value}, .call = [=](const Frame& f) {
                  const Tensor without_v = f[value].column_range(0, columns);
                  rotate(f.pass, without_v, without_v, backward);
                }};
  };
  return {.forward = rotation_of(qkv, /*backward=*/false),
          .backward = [=](Backward& b) { b.add(rotation_of(b.own_gradient_of(qkv), /*backward=*/true)); }};
}

Node normed_rope(Value qkv, const NormedHeads& q, const NormedHeads& k, Value spare, const Rotator& rotate) {
  const auto forward = [=](const Frame& f) {
    for (const NormedHeads& part : {q, k}) part.forward(f, qkv, spare, rotate);
  };
  const auto backward = [=](Backward& b) {
    const Value gradient = b.own_gradient_of(qkv);
    const Value own_spare = b.make_like(spare);
    b.add({.reads = {gradient, q.in, q.statistics, k.in, k.statistics},
           .writes = {gradient, own_spare},
           .call = [=](const Frame& f) {
             for (const NormedHeads& part : {q, k}) part.backward(f, gradient, own_spare, rotate);
           }});
  };
  return {.forward = {.reads = {qkv}, .writes = {qkv, q.in, q.statistics, k.in, k.statistics, spare}, .call = forward},
          .backward = backward};
}

// No single view has the heads of q, k or v in both layouts, so each of the three passes through a scratch value.
class Deinterleave final : public Layer {
 public:
  explicit Deinterleave(int64_t heads) : heads_(heads) {}

  Traits traits(const std::vector<ValueShape>& inputs) const override {
    return {.output = inputs[0],
            .scratch = {{inputs[0].width / 3}},
            .backward_reads_inputs = false,
            .is_token_wise = true,
            .recomputed_from = Recompute::products};
  }
  void forward(const Call& call) const override {
    for (int64_t part = 0; part < 3; ++part) {
      call.pass.kernels.convert(by_head(call.scratch[0]), interleaved(call.inputs[0], part));
      call.pass.kernels.convert(together(call.output, part), call.scratch[0]);
    }
  }
  void backward(const Call& call) const override {
    for (int64_t part = 0; part < 3; ++part) {
      call.pass.kernels.convert(call.scratch[0], together(call.output_gradient, part));
      call.pass.kernels.convert(interleaved(call.input_gradients[0], part), by_head(call.scratch[0]));
    }
  }

 private:
  static Tensor together(const Tensor& qkv, int64_t part) {
    return qkv.column_range(part * qkv.columns / 3, qkv.columns / 3);
  }
  // [tokens x heads, columns / heads]
  Tensor by_head(const Tensor& dense) const { return dense.reshaped(dense.rows * heads_, dense.columns / heads_); }
  Tensor interleaved(const Tensor& qkv, int64_t part) const { return together(by_head(qkv), part); }

  int64_t heads_;
};

// One half of each head of a dense tensor, as [tokens x heads, head size].
Tensor half_of_heads(const Tensor& dense, int64_t heads, int64_t half) {
  const int64_t size = dense.columns / heads / 2;
  return dense.reshaped(dense.rows * heads, 2 * size).column_range(half * size, size);
}

class JoinQueries final : public Layer {
 public:
  explicit JoinQueries(int64_t heads) : heads_(heads) {}

  Traits traits(const std::vector<ValueShape>& inputs) const override {
    return {.output = {inputs[0].width / 2 + inputs[1].width},
            .scratch = {{inputs[0].width / 2 / heads_, {}, heads_}},
            .backward_reads_inputs = false,
            .is_token_wise = true,
            .recomputed_from = Recompute::products};
  }
  void forward(const Call& call) const override {
    const Tensor queries = by_token(call.scratch[0]);
    call.pass.kernels.convert(call.scratch[0], half_of_heads(call.inputs[0], heads_, 0));
    call.pass.kernels.convert(call.output.column_range(0, queries.columns), queries);
    call.pass.kernels.convert(call.output.column_range(queries.columns, call.inputs[1].columns), call.inputs[1]);
  }
  void backward(const Call& call) const override {
    const Tensor queries = by_token(call.scratch[0]);
    if (const Tensor& gradient = call.input_gradients[1])
      call.pass.kernels.convert(gradient, call.output_gradient.column_range(queries.columns, gradient.columns));
    if (!call.input_gradients[0]) return;
    call.pass.kernels.convert(queries, call.output_gradient.column_range(0, queries.columns));
    call.pass.kernels.convert(half_of_heads(call.input_gradients[0], heads_, 0), call.scratch[0]);
    call.pass.kernels.zero(half_of_heads(call.input_gradients[0], heads_, 1));
  }

 private:
  Tensor by_token(const Tensor& dense) const { return dense.reshaped(dense.rows / heads_, dense.columns * heads_); }

  int64_t heads_;
};

class OutputGate final : public Layer {
 public:
  explicit OutputGate(int64_t heads) : heads_(heads) {}

  // The scratch value takes a gradient that is not wanted.
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    return {
        .output = inputs[0], .scratch = {inputs[0]}, .is_token_wise = true, .recomputed_from = Recompute::activation};
  }
  void forward(const Call& call) const override {
    call.pass.kernels.gate(by_head(call.output), operands(call), Activation::sigmoid);
  }
  void backward(const Call& call) const override {
    const Tensor& of_attended = call.input_gradients[0];
    const Tensor& of_queries = call.input_gradients[1];
    const GatePair gradients{of_queries ? half_of_heads(of_queries, heads_, 1) : by_head(call.scratch[0]),
                             by_head(of_attended ? of_attended : call.scratch[0])};
    call.pass.kernels.gate_backward(gradients, by_head(call.output_gradient), operands(call), Activation::sigmoid);
    if (of_queries) call.pass.kernels.zero(half_of_heads(of_queries, heads_, 0));
  }

 private:
  Tensor by_head(const Tensor& dense) const { return dense.reshaped(dense.rows * heads_, dense.columns / heads_); }
  GatePair operands(const Call& call) const {
    return {half_of_heads(call.inputs[1], heads_, 1), by_head(call.inputs[0])};
  }

  int64_t heads_;
};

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

Value UnitGraph::deinterleave(Value by_head, int64_t heads) {
  head_size_of(parts_->width_of(by_head), heads, heads);
  return layer("", std::make_shared<Deinterleave>(heads), {by_head});
}

Value UnitGraph::join_queries(Value gated_queries, Value keys_and_values, int64_t heads) {
  expect(parts_->width_of(gated_queries) % (2 * heads) == 0, "queries and their gates do not divide into their heads");
  return layer("", std::make_shared<JoinQueries>(heads), {gated_queries, keys_and_values});
}

Value UnitGraph::output_gate(Value attended, Value gated_queries, int64_t heads) {
  expect(parts_->width_of(gated_queries) == 2 * parts_->width_of(attended) && parts_->width_of(attended) % heads == 0,
         "attention's output and its gates differ in width");
  return layer("", std::make_shared<OutputGate>(heads), {attended, gated_queries});
}

Value UnitGraph::qk_norm(Value qkv, int64_t heads, int64_t key_heads, const QkNorm& norm) {
  return parts_->change_queries_and_keys(qkv, {heads, key_heads, {}, norm});
}

Value UnitGraph::rope(Value qkv, const RopeOptions& options) {
  const int64_t head_size = head_size_of(parts_->width_of(qkv), options.heads, options.key_heads);
  const Rotation& rotation = options.rotation;
  const int64_t rotated = 2 * std::ssize(rotation.frequencies);
  expect(rotated > 0 && rotated <= head_size, "RoPE needs from one frequency up to one for each pair of a head");
  expect(rotated == head_size || !options.norms, "RoPE with fused norms must rotate whole heads");
  expect(rotation.short_context == 0 || rotation.long_frequencies.size() == rotation.frequencies.size(),
         "RoPE has more or fewer frequencies for long rows");
  if (rotation.short_context > 0) parts_->builder.unit.short_context = rotation.short_context;
  return parts_->change_queries_and_keys(qkv, options);
}

Value UnitGraph::Parts::change_queries_and_keys(Value qkv, const RopeOptions& options) {
  const int64_t head_size = head_size_of(width_of(qkv), options.heads, options.key_heads);
  const Rotator rotate{options.rotation, head_size};
  expect(!list.nodes.empty() && list.nodes.back().forward.writes.front() == qkv &&
             list.nodes.back().rebuilt_from == Recompute::products,
         "RoPE or QK-norm does not follow the linear layer that makes its input");
  Node node = plain_rope(qkv, (options.heads + options.key_heads) * head_size, rotate);
  if (options.norms) {
    const QkNorm& norms = *options.norms;
    const auto normed = [&](const std::string& name, int64_t first_column, int64_t heads) {
      const int64_t groups = norms.across_heads ? 1 : heads;
      const int64_t width = heads * head_size / groups;
      return NormedHeads{declare_norm(builder, name, width, norms.options),
                         first_column,
                         groups,
                         width,
                         make(heads * head_size),
                         make(2 * groups, /*fp32=*/true)};
    };
    const NormedHeads q = normed(norms.query_name, 0, options.heads);
    const NormedHeads k = normed(norms.key_name, options.heads * head_size, options.key_heads);
    node = normed_rope(qkv, q, k, make(options.heads * head_size), rotate);
    node.parameters = parameters_since(q.norm.first);
  }
  node.rebuilt_from = Recompute::products;  // with the linear layer, whose output it overwrites
  node.tileable = false;
  list.nodes.push_back(std::move(node));
  return qkv;
}

Value UnitGraph::attention(Value qkv, const AttentionOptions& options) {
  const int64_t head_size = head_size_of(parts_->width_of(qkv), options.heads, options.key_heads);
  const int64_t group = options.heads / options.key_heads;
  parts_->builder.unit.attention.push_back(
      {options.heads, group, head_size, options.window, options.causal, options.dropout.probability > 0});
  parts_->note_dropout(options.dropout);
  parts_->takes_prefix_trees &= options.causal;

  const auto scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(head_size)));
  const int64_t width = options.heads * head_size;
  const Value y = parts_->make(width);
  const auto attention_in = [=](const Frame& f) {
    const MicroBatch& batch = f.pass.batch;
    return Attention{batch.row_offsets,
                     options.heads,
                     scale,
                     options.dropout.in(f.pass),
                     group,
                     options.window,
                     options.causal,
                     f.partly_read == y ? batch.read.unread : batch.prefixes.repeats};
  };
  const Value logsumexp = parts_->list.make({.width = options.heads, .type = DType::fp32, .is_expanded = true});
  const auto forward = [=](const Frame& f) {
    std::any* state = f.generation_state(y);
    if (state == nullptr) return f.pass.kernels.attend(f[y], f[logsumexp], f[qkv], attention_in(f));
    if (!state->has_value()) *state = KeyValueCache();
    std::any_cast<KeyValueCache&>(*state).attend(f.pass.kernels, f[y], f[logsumexp], f[qkv], attention_in(f));
  };
  const auto flops = [=](int64_t row_length) {
    return 4 * static_cast<double>(width) * mean_keys(options, row_length);
  };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value dqkv = b.make_like(qkv);
    const ColumnSums sums;
    const auto call = [=](const Frame& f) {
      f.pass.kernels.attend_backward(f[dqkv], f[dy], f[y], f[logsumexp], f[qkv], attention_in(f), sums.in(f));
    };
    b.add({.reads = {dy, y, logsumexp, qkv},
           .writes = {dqkv},
           .call = call,
           .flops = [=](int64_t row_length) { return 2 * flops(row_length); },
           .needs_whole_rows = true},
          sums);
    b.add_gradient(qkv, dqkv);
  };
  parts_->list.nodes.push_back(
      {{.reads = {qkv}, .writes = {y, logsumexp}, .call = forward, .flops = flops, .needs_whole_rows = true},
       Recompute::block,
       backward,
       {},
       /*tileable=*/false});
  return y;
}

}  // namespace shardwise
