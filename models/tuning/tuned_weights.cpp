#include "models/tuning/tuned_weights.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

TensorSource uniform_values(uint64_t seed, const std::string& name, float bound) {
  uint64_t key = root_key(seed, Draw::adapters);
  for (const unsigned char letter : name) key = child_key(key, letter);
  return [=](int64_t first, std::span<float> values) {
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = bound * (static_cast<float>(child_key(key, first + i) >> 40) * 0x1p-23F - 1);
  };
}

TensorSource rounded_to_nf4(TensorSource source, int64_t elements) {
  return [source = std::move(source), elements](int64_t first, std::span<float> values) {
    const int64_t start = first / Nf4Block::elements * Nf4Block::elements;
    std::vector<float> whole(std::min(elements, round_up(first + std::ssize(values), Nf4Block::elements)) - start);
    std::vector<Nf4Block> blocks(nf4_blocks(std::ssize(whole)));
    source(start, whole);
    quantize_nf4(blocks, whole);
    dequantize_nf4(whole, blocks);
    std::copy_n(whole.begin() + (first - start), values.size(), values.begin());
  };
}

// Reads all of a source at the first call, and keeps that until its last element has been asked for.
TensorSource held_whole(TensorSource source, int64_t elements) {
  const auto held = std::make_shared<std::vector<float>>();
  return [source = std::move(source), elements, held](int64_t first, std::span<float> values) {
    if (held->empty()) {
      held->resize(elements);
      source(0, *held);
    }
    std::copy_n(held->begin() + first, values.size(), values.begin());
    if (first + std::ssize(values) == elements) *held = std::vector<float>();
  };
}

// The blocks of a Conv1D weight run down its columns.
TensorSource rounded_weight(const TensorSource& source, const Projection& projection) {
  const int64_t elements = projection.matrices() * projection.inputs * projection.outputs;
  if (!projection.conv1d) return rounded_to_nf4(source, elements);
  const TensorSource rounded = rounded_to_nf4(transposed(source, projection.inputs, projection.outputs), elements);
  return held_whole(transposed(held_whole(rounded, elements), projection.outputs, projection.inputs), elements);
}

// A matrix of `columns` plus scale x left [rows, rank] x right [rank, columns].
struct LowRankSum {
  void operator()(int64_t first, std::span<float> values) const {
    constexpr int64_t band = 32;  // its sums stay in registers
    matrix(first, values);
    const int64_t end = first + std::ssize(values);
    const int64_t first_row = first / columns;
    std::vector<float> lefts((divide_up(end, columns) - first_row) * rank);
    std::vector<float> rights(rank * columns + band);
    left(first_row * rank, lefts);
    right(0, std::span(rights).first(rank * columns));
    for (int64_t at = first; at < end;) {
      const float* factors = &lefts[(at / columns - first_row) * rank];
      std::array<float, band> sums{};
      for (int64_t k = 0; k < rank; ++k) {
        const float* terms = &rights[k * columns + at % columns];
        for (int64_t i = 0; i < band; ++i) sums[i] += factors[k] * terms[i];
      }
      const int64_t count = std::min({band, end - at, columns - at % columns});
      for (int64_t i = 0; i < count; ++i, ++at) values[at - first] += scale * sums[i];
    }
  }

  TensorSource matrix, left, right;
  int64_t columns, rank;
  float scale;
};

TensorSource with_adapter(const TensorSource& weight, const TensorSource& a, const TensorSource& b,
                          const Projection& projection, const Lora& lora) {
  if (!projection.conv1d && !projection.inputs_first)
    return LowRankSum{weight, b, a, projection.inputs, lora.rank, lora.scale()};
  return LowRankSum{weight,
                    transposed(a, lora.rank, projection.inputs),
                    transposed(b, projection.outputs, lora.rank),
                    projection.outputs,
                    lora.rank,
                    lora.scale()};
}

TensorSource from_element(TensorSource source, int64_t start) {
  return [source = std::move(source), start](int64_t first, std::span<float> values) { source(start + first, values); };
}

// The elements `start`, `start + step` and so on.
TensorSource every_nth(TensorSource source, int64_t start, int64_t step) {
  return [source = std::move(source), start, step](int64_t first, std::span<float> values) {
    std::vector<float> all(values.size() * step);
    source(first * step, all);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = all[i * step + start];
  };
}

TensorSource with_expert_adapters(const TensorSource& weight, const TensorSource& a, const TensorSource& b,
                                  const Projection& projection, const Lora& lora) {
  return [=](int64_t first, std::span<float> values) {
    const int64_t each = projection.inputs * projection.outputs;
    while (!values.empty()) {
      const int64_t expert = first / each;
      const std::span run = values.first(std::min(std::ssize(values), each - first % each));
      with_adapter(from_element(weight, expert * each), from_element(a, expert * lora.rank * projection.inputs),
                   every_nth(b, expert, projection.experts), projection, lora)(first % each, run);
      first += std::ssize(run);
      values = values.subspan(run.size());
    }
  };
}

}  // namespace

TensorSources with_adapters(const Model& plain, const Tuning& tuning, TensorSources base, TensorSources trained,
                            uint64_t seed) {
  if (tuning.unties_head)
    base[head_table_name] = base.at(plain.parameters[plain.units.back()->traits().parameters.back()].name);
  for (const Projection& projection : projections_of(plain)) {
    if (!tuning.adapted.contains(projection.name)) continue;
    base[projection.lora_a()] =
        uniform_values(seed, projection.lora_a(), 1 / std::sqrt(static_cast<float>(projection.inputs)));
    base[projection.lora_b()] = [](int64_t /*first*/, std::span<float> values) { std::ranges::fill(values, 0); };
  }
  trained.merge(base);
  return trained;
}

WeightSource tuned_weights(const Model& plain, const Model& model, TensorSources tensors) {
  const std::set<std::string> quantized = tuning_stated_in(model).quantized;
  for (const Projection& projection : projections_of(plain)) {
    TensorSource& weight = tensors.at(projection.weight());
    if (projection.conv1d && quantized.contains(projection.weight()))
      weight = transposed(weight, projection.inputs, projection.outputs);
  }
  return by_parameter(model.parameters, tensors);
}

TensorSources merged_weights(const Model& plain, const Tuning& tuning, TensorSources tensors, bool already_rounded) {
  for (const Projection& projection : projections_of(plain)) {
    TensorSource& weight = tensors.at(projection.weight());
    if (tuning.quantized.contains(projection.weight()) && !already_rounded) weight = rounded_weight(weight, projection);
    if (!tuning.adapted.contains(projection.name)) continue;
    const auto merge = projection.experts > 0 ? with_expert_adapters : with_adapter;
    weight = merge(weight, tensors.at(projection.lora_a()), tensors.at(projection.lora_b()), projection, tuning.lora);
  }
  return tensors;
}

}  // namespace shardwise
