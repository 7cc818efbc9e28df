// The values that the planner tries for a setting.
#pragma once

#include <cstdint>
#include <vector>

#include "sharding/planner/planner.h"

namespace shardwise {

template <class Value>
std::vector<Value> choices(bool free, Value given, const std::vector<Value>& all) {
  return free ? all : std::vector{given};
}

std::vector<int64_t> divisors(int64_t number);

// Thins a list of more than `few` numbers to a roughly geometric series, keeping the largest.
std::vector<int64_t> thinned(const std::vector<int64_t>& numbers, size_t few);

// The given strategy with each size of micro-batch that may be chosen, for a step of `samples`. Where rows differ much
// in length, a budget of tokens does all that a count of rows does in less memory, so no count is tried.
std::vector<Strategy> micro_batch_choices(const Strategy& given, bool free, int64_t samples, int ranks);

// Groups of one host, of four, of sixteen and so on.
std::vector<int> group_sizes(const Hosts& hosts, int ranks);

}  // namespace shardwise
