// The settings that the planner chooses, as one table. The recompute levels are not in it: they are found for each
// candidate by bisection, in fitting.h.
#pragma once

#include <cstdint>
#include <vector>

#include "sharding/planner/planner.h"

namespace shardwise {

// Returns a strategy for each combination of the values that the search space leaves open, for `ranks` that take
// `samples` between them in a step. Free offloads move everything to the host, and there are no sharding groups yet.
std::vector<Strategy> all_combinations(const Job& given, const SearchSpace& search_space, int ranks, int64_t samples);

// Strategies with the same stage, offloads and use of groups have the same number here, and simpler ones a lower one.
int family_of(const Strategy& strategy);
// Counts the offloads, the use of a disk and the use of groups.
int complexity_of(const Strategy& strategy);

// The sizes of sharding groups to try: one host, four hosts, sixteen hosts and so on.
std::vector<int> group_sizes(const Hosts& hosts, int ranks);

// In rising order.
std::vector<int64_t> divisors(int64_t number);

}  // namespace shardwise
