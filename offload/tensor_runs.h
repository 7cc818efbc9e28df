// Which tensors a flat array holds. Stochastic rounding needs to know, since its noise is keyed by tensor and element.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/numerics/stochastic_rounding.h"

namespace shardwise {

// Consecutive elements of one tensor.
struct TensorRun {
  int tensor = 0;
  int64_t element = 0;  // of the tensor, at the run's start
  int64_t offset = 0;   // in the array
  int64_t count = 0;    // with the padding that follows the tensor

  RoundingNoise noise(uint64_t key) const { return {child_key(key, tensor), element}; }
};

using TensorRuns = std::vector<TensorRun>;

// The runs within a slice of the array, with offsets from the start of the slice.
inline TensorRuns sliced(const TensorRuns& runs, int64_t first, int64_t count) {
  TensorRuns within;
  for (const TensorRun& run : runs) {
    const int64_t begin = std::max(first, run.offset);
    const int64_t end = std::min(first + count, run.offset + run.count);
    if (begin < end) within.push_back({run.tensor, run.element + begin - run.offset, begin - first, end - begin});
  }
  return within;
}

}  // namespace shardwise
