#include "models/objectives/logits_head.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

// cuBLAS is fastest where every dimension is a multiple of 16 bytes.
constexpr int64_t target_multiple = 8;
// The vocabulary is padded to this with rows of zeros, since cuBLAS is much slower on odd sizes. The softmax leaves
// the padding out.
constexpr int64_t vocabulary_multiple = 64;

bool wants_state_gradient(const Pass& pass) {
  const auto present = [](const Tensor& gradient) { return static_cast<bool>(gradient); };
  return pass.input_gradient || std::any_of(pass.gradients.begin(), pass.gradients.end() - 1, present);
}

Unit::Traits as_logits_head(Unit::Traits traits) {
  traits.overwrites_gradients = true;
  traits.skips_absent_gradients = true;
  traits.takes_prefix_trees = true;
  return traits;
}

}  // namespace

std::vector<Tensor> TargetList::carve(Carver& memory, const MicroBatchSize& size, bool merges) {
  const int64_t listed = size.tokens - size.masked.value_or(0) - (merges ? size.repeated_targets : 0);
  const int64_t entries = round_up(std::max<int64_t>(1, listed), target_multiple);
  const auto numbers = [&](int64_t count) { return memory.take(DType::int32, count, 1); };
  const bool has_counts = merges && size.distinct > 0 && (size.repeated_targets > 0 || !size.masked);
  return {numbers(entries), numbers(entries), numbers((size.distinct > 0 ? size.distinct : size.tokens) + 1),
          numbers(entries), has_counts ? memory.take(DType::fp32, entries, 1) : Tensor{}};
}

TargetList::TargetList(const MicroBatch& batch) {
  const std::vector<Tensor>& all = batch.prepared;
  if (!all.empty())
    std::tie(tokens, targets, by_token.offsets, by_token.members, counts) =
        std::tie(all[0], all[1], all[2], all[3], all[4]);
}

void TargetList::fill(const MicroBatch& batch) const {
  const std::span<const int32_t> wanted = numbers_in(batch.inputs[targets_name]);
  const PrefixTree& tree = batch.prefixes;
  const int64_t masked = batch.masked_before.back();
  if (std::ranges::count(wanted, no_target) < masked)
    refuse("the shapes of a micro-batch's samples count {} masked tokens, but fewer have no_target.", masked);
  std::ranges::fill(numbers_in(tokens), 0);
  std::ranges::fill(numbers_in(targets), no_target);
  if (counts) std::fill_n(counts.row<float>(), counts.rows, 1.0F);
  std::vector<int32_t> entries(wanted.size());  // by token
  int32_t listed = 0;
  for (int32_t token = 0; token < std::ssize(wanted); ++token) {
    if (wanted[token] == no_target) continue;
    const int32_t node = tree ? *tree.nodes.row<int32_t>(token) : token;
    const int32_t first = counts ? *tree.firsts.row<int32_t>(node) : token;
    if (first != token && wanted[first] == wanted[token]) {
      ++*counts.row<float>(entries[first]);
      continue;
    }
    entries[token] = listed;
    *tokens.row<int32_t>(listed) = node;
    *targets.row<int32_t>(listed++) = wanted[token];
  }
  list_members(by_token, numbers_in(tokens).first(listed));
}

LogitsHead::LogitsHead(Traits traits, const LogitsShape& shape)
    : Head(as_logits_head(std::move(traits))), shape_(shape) {}

int64_t LogitsHead::table_rows_multiple() const { return vocabulary_multiple; }

double LogitsHead::flops_per_token(Phase phase, Recompute /*level*/, int64_t /*row_length*/) const {
  return 2 * static_cast<double>((phase == Phase::backward ? shape_.backward_matmuls : 1) * shape_.width *
                                 shape_.vocabulary);
}

LogitsShape LogitsHead::tuned_shape(UnitTuner& tuner) const {
  const size_t table = tuner.unit.parameters.size() - 1;
  if (tuner.tuning.unties_head) {
    const Parameter own{.name = head_table_name, .shape = tuner.parameter(table).shape, .is_table = true};
    tuner.unit.parameters.pop_back();
    tuner.add(own);
  }
  bool to_states = tuner.wants_input_gradient;
  for (size_t slot = 0; slot < table; ++slot) to_states = to_states || !tuner.parameter(slot).frozen;
  LogitsShape shape = shape_;
  shape.backward_matmuls = 1 + (to_states ? 1 : 0) + (tuner.parameter(table).frozen ? 0 : 1);
  return shape;
}

LogitsHead::Tensors LogitsHead::carve(Storage& storage) const {
  const int64_t rows = round_up(storage.all_tokens(), target_multiple);  // the most entries of a TargetList
  Carver& scratch = storage.scratch;
  // Each chunk goes through the whole weight and its gradient, so a short one would be bound by memory.
  const int64_t chunk = std::max(storage.efficient_rows, std::min<int64_t>(round_up(rows / 4, 256), 4096));
  Tensors t{scratch.take(storage.type, rows, shape_.width), scratch.take(DType::fp32, rows, 2),
            scratch.take(storage.type, rows, shape_.width), scratch.take(DType::fp32, rows, 1),
            scratch.take(DType::fp32, std::min(rows, chunk), round_up(shape_.vocabulary, vocabulary_multiple))};
  if (shape_.options.cap > 0) t.capped_logits = scratch.take(DType::fp32, t.logits.rows, t.logits.columns);
  return t;
}

Tensor LogitsHead::pick_targets(Pass& pass, const Tensors& t) {
  const TargetList list(pass.batch);
  if (!list) return pass.input;
  const Tensor picked = t.picked.row_range(0, list.tokens.rows);
  pass.kernels.embed(picked, pass.input, list.tokens, /*accumulate=*/false);
  return picked;
}

void LogitsHead::normalize(Pass& pass, const Tensors& t, const Tensor& in) const {
  const Tensor out = t.normed.row_range(0, in.rows);
  if (!shape_.norm) return pass.kernels.convert(out, in);
  shape_.norm->forward(pass, out, t.statistics.row_range(0, in.rows), in);
}

void LogitsHead::to_logits(LayerKernels& kernels, const Tensor& logits, const Tensor& products, const Tensor& states,
                           const Tensor& table) const {
  const auto [scale, cap] = shape_.options;
  kernels.matmul(products, states, table, {.transpose_b = true, .scale = scale / (cap > 0 ? cap : 1)});
  if (cap == 0) return;
  kernels.activate(logits, products, Activation::tanh);
  kernels.scale(logits, logits, cap);
}

Tensor LogitsHead::to_losses(Pass& pass, const Tensors& t, Chunk chunk, std::optional<float> weight) const {
  LayerKernels& kernels = pass.kernels;
  const TargetList list(pass.batch);
  const Tensor& table = pass.weights.back();
  const bool is_capped = shape_.options.cap > 0;
  const auto of_chunk = [&](const Tensor& all) { return all ? all.row_range(chunk.first, chunk.count) : all; };
  const auto padded = [&](const Tensor& memory) {
    return memory.row_range(0, chunk.count).column_range(0, table.rows);
  };
  const auto unpadded = [&](const Tensor& logits) { return logits.column_range(0, shape_.vocabulary); };
  const Tensor products = padded(t.logits);
  const Tensor logits = is_capped ? padded(t.capped_logits) : products;
  const Tensor gradient = products.narrowed(pass.storage.type);
  to_logits(kernels, logits, products, of_chunk(t.normed), table);
  kernels.cross_entropy(of_chunk(t.losses), weight ? unpadded(is_capped ? logits : gradient) : Tensor{},
                        unpadded(logits), of_chunk(list ? list.targets : pass.batch.inputs[targets_name]),
                        weight.value_or(0) * shape_.options.scale, of_chunk(list.counts));
  if (!weight) return {};
  if (is_capped) {
    kernels.activate_backward(unpadded(logits), unpadded(products), Activation::tanh);
    kernels.convert(unpadded(gradient), unpadded(logits));
  }
  kernels.zero(gradient.column_range(shape_.vocabulary, gradient.columns - shape_.vocabulary));
  return gradient;
}

// The factors go on the states and on their gradient, which are far narrower than the logits.
void LogitsHead::from_logits(Pass& pass, const Tensors& t, Chunk chunk, const Tensor& gradient, const Tensor& factors) {
  LayerKernels& kernels = pass.kernels;
  const size_t table = pass.weights.size() - 1;
  const Tensor states = t.normed.row_range(chunk.first, chunk.count);
  if (pass.gradients[table]) {
    if (factors) kernels.sum_rows(states, states, {.factors = factors});
    kernels.matmul(pass.gradients[table], gradient, states,
                   {.transpose_a = true, .accumulate = pass.accumulates(table)});
  }
  if (!wants_state_gradient(pass)) return;
  kernels.matmul(states, gradient, pass.weights[table], {});
  if (factors) kernels.sum_rows(states, states, {.factors = factors});
}

void LogitsHead::to_input_gradient(Pass& pass, const Tensors& t, const Tensor& in) const {
  if (!wants_state_gradient(pass)) return;
  const TargetList list(pass.batch);
  const bool scatters = list && pass.input_gradient;
  const Tensor gradient = t.normed.row_range(0, in.rows);
  if (shape_.norm) {
    shape_.norm->backward(pass, scatters ? gradient : pass.input_gradient, gradient, in,
                          t.statistics.row_range(0, in.rows), {});
  } else if (!scatters) {
    pass.kernels.convert(pass.input_gradient, gradient);
  }
  if (scatters) pass.kernels.sum_rows(pass.input_gradient, gradient, list.by_token);
}

}  // namespace shardwise
