// Samples as plain lists.
#pragma once

#include <vector>

#include "runtime/samples.h"

namespace shardwise {

using Ids = std::vector<int32_t>;
using Sample = std::pair<Ids, Ids>;  // inputs and targets

inline Sample sample_of(const Samples& samples, int64_t index) {
  const int64_t tokens = samples.shape(index).tokens;
  Sample sample{Ids(tokens), Ids(tokens)};
  samples.read(index, {{{"input_ids", Tensor::dense(sample.first.data(), DType::int32, tokens, 1)},
                        {"targets", Tensor::dense(sample.second.data(), DType::int32, tokens, 1)}}});
  return sample;
}

inline std::vector<Sample> all_of(const Samples& samples) {
  std::vector<Sample> all(samples.count());
  for (int64_t index = 0; index < samples.count(); ++index) all[index] = sample_of(samples, index);
  return all;
}

}  // namespace shardwise
