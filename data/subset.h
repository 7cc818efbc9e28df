// A part of a set: what is held out of it, or what is left.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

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
// The samples from `first` up to `end`.
std::unique_ptr<Dataset> sample_range(const std::shared_ptr<const Dataset>& set, int64_t first, int64_t end);
// One sample from each of `count` equal ranges, as in hold_out(), but by a draw of its own.
std::unique_ptr<Dataset> drawn_samples(const std::shared_ptr<const Dataset>& set, int64_t count, uint64_t seed);
// `left_out` is in rising order. `reason` follows "3 left out " in the summary.
std::unique_ptr<Dataset> without_samples(const std::shared_ptr<const Dataset>& set, std::vector<int64_t> left_out,
                                         std::string_view reason);

}  // namespace shardwise
