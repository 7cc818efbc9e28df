// A part of a set: what is held out of it, or what is left.
#pragma once

#include <cstdint>
#include <memory>

#include "data/dataset.h"

namespace shardwise {

// hold_out() cuts the set into `held` equal ranges, and draws one sample from each. So both parts keep the set's order,
// span all of it, and need no table of indices. If `most` is lower, an evenly spaced subset of the drawn is held.
struct Split {
  std::unique_ptr<Dataset> rest;
  std::unique_ptr<Dataset> held;
};
Split hold_out(const std::shared_ptr<const Dataset>& set, int64_t held, int64_t most, uint64_t seed);

std::unique_ptr<Dataset> first_samples(const std::shared_ptr<const Dataset>& set, int64_t count);

}  // namespace shardwise
