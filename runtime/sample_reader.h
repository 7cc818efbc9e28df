// Reads single samples into plain memory, for those who look at them outside a step.
#pragma once

#include <span>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

class SampleReader {
 public:
  // `inputs` are a model's, and must outlive it.
  explicit SampleReader(const std::vector<Input>& inputs) : inputs_(inputs), memory_(inputs.size()) {}

  // The result holds until the next call.
  NamedTensors read(const Samples& samples, int64_t index, int64_t tokens) {
    NamedTensors all;
    for (size_t number = 0; number < inputs_.size(); ++number) {
      const Input& input = inputs_[number];
      memory_[number].resize(divide_up(tokens * input.columns * size_of(input.type), sizeof(uint64_t)));
      all.tensors.emplace_back(input.name, Tensor::dense(memory_[number].data(), input.type, tokens, input.columns));
    }
    samples.read(index, all);
    return all;
  }

 private:
  const std::vector<Input>& inputs_;
  std::vector<std::vector<uint64_t>> memory_;
};

// A dense tensor of int32 on the host.
inline std::span<int32_t> numbers_in(const Tensor& tensor) {
  return {tensor.row<int32_t>(), static_cast<size_t>(tensor.elements())};
}

// Fills lists on the host so that row r of the sum has each member m with rows[m] == r, in rising order.
inline void list_members(const RowSums& sums, std::span<const int32_t> rows) {
  const std::span<int32_t> offsets = numbers_in(sums.offsets);
  std::ranges::fill(offsets, 0);
  for (const int32_t row : rows) ++offsets[row];
  for (size_t row = 1; row < offsets.size(); ++row) offsets[row] += offsets[row - 1];
  for (auto member = static_cast<int32_t>(rows.size()); member-- > 0;)
    *sums.members.row<int32_t>(--offsets[rows[member]]) = member;
}

}  // namespace shardwise
