// The sums of a model's loss terms over some samples, and the counts that they are divided by.
#pragma once

#include <array>
#include <cmath>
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

  int64_t counted(Divisor divisor) const { return static_cast<int64_t>(std::ceil(value_of(divisor))); }
  // The divisor of the first term. While it is 0, there is no loss.
  int64_t targets() const { return counted(terms_.front().divisor); }
  // As TermSum::gradient, for each term.
  std::vector<float> gradients(double loss_scale) const;
  // How the step's gradient is to be unscaled and clipped, if the passes have used gradients().
  GradientScaling scaling(double loss_scale, double clip_norm) const;
  // A term whose divisor is 0 has a mean of NaN.
  std::vector<double> means() const;
  double loss() const;

 private:
  double value_of(Divisor divisor) const;
  // The passes cannot wait for the sum of the second term, so they divide by the step's tokens in its place.
  double known_in_advance(Divisor divisor) const;

  const std::vector<LossTerm>& terms_;
  std::vector<ExactSum> sums_;
  std::array<int64_t, 4> counts_{};  // by Divisor
};

}  // namespace shardwise
