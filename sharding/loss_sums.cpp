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

double LossSums::value_of(Divisor divisor) const {
  if (divisor == Divisor::second_term) return sums_.at(1).value();
  return static_cast<double>(counts_.at(static_cast<size_t>(divisor)));
}

double LossSums::known_in_advance(Divisor divisor) const {
  return std::max(1.0, value_of(divisor == Divisor::second_term ? Divisor::tokens : divisor));
}

std::vector<float> LossSums::gradients(double loss_scale) const {
  std::vector<float> all(terms_.size());
  std::ranges::transform(terms_, all.begin(), [&](const LossTerm& term) {
    return static_cast<float>(term.weight * loss_scale / known_in_advance(term.divisor));
  });
  return all;
}

GradientScaling LossSums::scaling(double loss_scale, double clip_norm) const {
  const Divisor divisor = terms_.front().divisor;
  if (divisor != Divisor::second_term) return {loss_scale, clip_norm, /*has_targets=*/targets() > 0};
  return {.loss_scale = loss_scale / known_in_advance(divisor), .clip_norm = clip_norm, .divides_by_second_term = true};
}

std::vector<double> LossSums::means() const {
  std::vector<double> all(terms_.size());
  std::ranges::transform(terms_, sums_, all.begin(), [&](const LossTerm& term, const ExactSum& sum) {
    return value_of(term.divisor) > 0 ? sum.value() / value_of(term.divisor) : NAN;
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
