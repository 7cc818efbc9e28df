#include "sharding/planner/choices.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "sharding/packing.h"

namespace shardwise {
namespace {

// From the longest row, doubling up to what holds all of a usual step on a rank, with some to spare.
std::vector<int64_t> token_budgets(const Strategy& strategy, int64_t rows) {
  const double mean = strategy.batch.lengths.mean > 0 ? strategy.batch.lengths.mean
                                                      : static_cast<double>(strategy.batch.sequence_length);
  const int64_t ample = std::min(rows * strategy.batch.sequence_length,
                                 round_up(std::llround(1.25 * mean * static_cast<double>(rows)), 64));
  std::vector<int64_t> budgets{strategy.batch.sequence_length};
  while (budgets.back() < ample) budgets.push_back(std::min(ample, 2 * budgets.back()));
  return budgets;
}

}  // namespace

std::vector<int64_t> divisors(int64_t number) {
  std::set<int64_t> all;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) all.insert({divisor, number / divisor});
  }
  return {all.begin(), all.end()};
}

std::vector<int64_t> thinned(const std::vector<int64_t>& numbers, size_t few) {
  std::vector<int64_t> kept;
  for (const int64_t number : numbers) {
    if (numbers.size() <= few || kept.empty() || number >= 2 * kept.back() || number == numbers.back())
      kept.push_back(number);
  }
  return kept;
}

std::vector<Strategy> micro_batch_choices(const Strategy& given, bool free, int64_t samples, int ranks) {
  const int64_t rows = divide_up(samples, ranks);
  const bool are_uneven =
      given.batch.lengths.mean > 0 && given.batch.lengths.mean < 0.9 * static_cast<double>(given.batch.sequence_length);
  std::vector<Strategy> all;
  if (given.packs() || (free && are_uneven)) {
    for (const int64_t budget : choices(free, given.batch.token_budget, token_budgets(given, rows)))
      all.push_back(packed(given, budget, samples, ranks));
    return all;
  }
  for (const int64_t micro : choices(free, given.batch.micro_batch, thinned(divisors(rows), 24))) {
    if (rows % micro != 0) continue;
    all.push_back(given);
    all.back().batch.micro_batch = micro;
    all.back().batch.accumulation = rows / micro;
  }
  return all;
}

std::vector<int> group_sizes(const Hosts& hosts, int ranks) {
  std::vector<int> sizes;
  if (ranks % hosts.count() != 0) return sizes;
  for (int size = ranks / hosts.count(); size < ranks; size *= 4) {
    if (ranks % size == 0 && size > 1) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace shardwise
