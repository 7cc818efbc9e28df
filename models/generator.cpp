#include "models/generator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/error.h"
#include "runtime/sorting.h"

namespace shardwise {
namespace {

// Aligned, like a plan's.
Tensor buffer_in(std::vector<std::byte>& storage, int64_t bytes) {
  if (std::ssize(storage) < bytes + alignment_bytes) storage.resize(bytes + alignment_bytes);
  return Tensor::dense(storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % alignment_bytes, DType::byte, 1,
                       bytes);
}

// Sets all other weights to zero.
void keep_likeliest(std::vector<double>& weights, const Sampling& sampling) {
  std::vector<size_t> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  sort_stably(order, [&](size_t token) { return -weights[token]; });
  const size_t most = sampling.top_k > 0 ? std::min<size_t>(sampling.top_k, order.size()) : order.size();
  double total = 0;
  for (size_t place = 0; place < most; ++place) total += weights[order[place]];
  double kept = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    if (place >= most || (place > 0 && kept >= sampling.top_p * total)) weights[order[place]] = 0;
    kept += weights[order[place]];
  }
}

}  // namespace

Generator::Generator(const Model& model, const WeightSource& source, DType type, int64_t vocabulary, int threads)
    : model_(model),
      type_(type),
      vocabulary_(vocabulary),
      threads_(threads),
      device_(make_cpu_device(threads)),
      memory_(device_->allocate(
          Space::device, model.parameter_count() * size_of(type) + std::ssize(model.parameters) * alignment_bytes)),
      states_(model.units.size()) {
  Carver memory(Tensor::dense(memory_.memory.get(), DType::byte, 1, memory_.bytes));
  for (int index = 0; index < std::ssize(model.parameters); ++index) {
    const int64_t elements = model.parameters[index].elements();
    const int64_t columns = model.parameters[index].shape.back();
    const Tensor weights = weights_.emplace_back(memory.take(type, elements / columns, columns));
    read_in_runs(source, index, elements, [&](int /*parameter*/, int64_t first, std::span<const float> run) {
      narrow(weights.data + first * size_of(type), type, run);
    });
  }
}

std::vector<float> Generator::feed(std::span<const int32_t> tokens) {
  expect(!tokens.empty(), "a model is fed no token");
  auto cached = static_cast<int32_t>(text_.size());
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  // From here on every position has other RoPE frequencies, so the keys so far are void.
  if (cached <= model_.short_context() && std::ssize(text_) > model_.short_context()) {
    states_.assign(states_.size(), {});
    cached = 0;
  }
  std::vector<int32_t> ids(text_.begin() + cached, text_.end());
  const auto count = static_cast<int32_t>(ids.size());
  std::vector<int32_t> positions(count);
  std::iota(positions.begin(), positions.end(), cached);
  const std::array<int32_t, 2> offsets{0, count};
  const std::array<int32_t, 2> one_row{0, 1};
  const MicroBatch batch{.inputs = {{{"input_ids", Tensor::dense(ids.data(), DType::int32, count, 1)}}},
                         .positions = Tensor::dense(positions.data(), DType::int32, count, 1),
                         .row_offsets = offsets,
                         .sample_rows = one_row,
                         .cached_tokens = cached};
  const AttentionKind largest = model_.largest_attention();
  const KernelNeeds needs{count, largest.head_size, largest.heads, count, type_, largest.group};
  std::vector<float> logits(vocabulary_);

  device_->launch(Stream::compute, [&](Kernels& kernels) {
    kernels.use_workspace(buffer_in(workspace_, cpu_workspace_bytes(needs, threads_)));
    std::vector<std::byte> scratch;
    std::array<std::vector<std::byte>, 2> activations;
    Tensor previous;
    for (size_t index = 0; index < model_.units.size(); ++index) {
      const Unit& unit = *model_.units[index];
      Pass pass{.kernels = kernels, .batch = batch, .storage = {Phase::evaluate, Recompute::none, type_, count}};
      unit.lay_out(pass.storage);
      pass.storage.scratch = Carver(buffer_in(scratch, pass.storage.scratch.used()));
      for (const int parameter : unit.traits().parameters) pass.weights.push_back(weights_[parameter]);
      const int64_t width = unit.traits().output_width;
      pass.input = previous;
      pass.output = previous =
          index + 1 == model_.units.size()
              ? Tensor::dense(logits.data(), DType::fp32, 1, vocabulary_)
              : Carver(buffer_in(activations[index % 2], count * width * size_of(type_))).take(type_, count, width);
      pass.generation_states = &states_[index];
      for (const LossTerm& term : model_.terms) pass.terms.push_back({term.name});
      unit.forward(pass);
    }
  });
  device_->synchronize();
  return logits;
}

int32_t choose_token(std::span<const float> logits, const Sampling& sampling, std::mt19937_64& random) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw std::runtime_error("the model's logits are not finite. Its weights may be damaged.");
  }
  const auto best = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());
  std::vector<double> weights(logits.size());
  std::ranges::transform(logits, weights.begin(),
                         [&](float logit) { return std::exp((logit - *best) / sampling.temperature); });
  if (sampling.top_k > 0 || sampling.top_p < 1) keep_likeliest(weights, sampling);
  return std::discrete_distribution<int32_t>(weights.begin(), weights.end())(random);
}

}  // namespace shardwise
