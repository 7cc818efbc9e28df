#include "sharding/loss_sums.h"

#include <algorithm>
#include <cmath>

namespace shardwise {

void LossSums::count(const std::vector<Rows>& micro_batches) {
  const auto count_of = [&](Divisor divisor) -> int64_t& { return counts_.at(static_cast<size_t>(divisor)); };
  for (const Rows& rows : micro_batches) {
    count_of(Divisor::targets) += rows.targets;
    count_of(Divisor::tokens) += rows.tokens();
    count_of(Divisor::rows) += std::ssize(rows.offsets) - 1;
    count_of(Divisor::samples) += std::ssize(rows.samples);
  }
}

void LossSums::add(std::span<const ExactSum> sums) {
  for (size_t index = 0; index < sums_.size(); ++index) sums_[index] += sums[index];
}

void LossSums::add(const LossSums& other) {
  add(other.sums_);
  std::ranges::transform(counts_, other.counts_, counts_.begin(), std::plus{});
}

std::vector<float> LossSums::gradients(double loss_scale) const {
  std::vector<float> all(terms_.size());
  std::ranges::transform(terms_, all.begin(), [&](const LossTerm& term) {
    return static_cast<float>(term.weight * loss_scale /
                              static_cast<double>(std::max<int64_t>(1, counted(term.divisor))));
  });
  return all;
}

std::vector<double> LossSums::means() const {
  std::vector<double> all(terms_.size());
  std::ranges::transform(terms_, sums_, all.begin(), [&](const LossTerm& term, const ExactSum& sum) {
    return counted(term.divisor) > 0 ? sum.value() / static_cast<double>(counted(term.divisor)) : NAN;
  });
  return all;
}

double LossSums::loss() const {
  if (targets() == 0) return NAN;
  const std::vector<double> all = means();
  double total = 0;
  for (size_t index = 0; index < terms_.size(); ++index) {
    if (terms_[index].weight != 0 && counted(terms_[index].divisor) > 0) total += terms_[index].weight * all[index];
  }
  return total;
}

}  // namespace shardwise
