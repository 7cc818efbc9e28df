// The sums of a model's loss terms over some samples, and the counts that they are divided by.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/plan/step_arguments.h"

namespace shardwise {

class LossSums {
 public:
  explicit LossSums(const std::vector<LossTerm>& terms) : terms_(terms), sums_(terms.size()) {}

  // Counts the micro-batches of all ranks.
  void count(const std::vector<Rows>& micro_batches);
  void add(std::span<const ExactSum> sums);
  void add(const LossSums& other);

  int64_t counted(Divisor divisor) const { return counts_.at(static_cast<size_t>(divisor)); }
  // The divisor of the first term. While it is 0, there is no loss.
  int64_t targets() const { return counted(terms_.front().divisor); }
  // As TermSum::gradient, for each term.
  std::vector<float> gradients(double loss_scale) const;
  // A term whose divisor is 0 has a mean of NaN.
  std::vector<double> means() const;
  double loss() const;

 private:
  const std::vector<LossTerm>& terms_;
  std::vector<ExactSum> sums_;
  std::array<int64_t, 4> counts_{};  // by Divisor
};

}  // namespace shardwise
