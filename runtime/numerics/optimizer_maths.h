// The scalar arithmetic of AdamW, gradient clipping and the overflow check, written once so that every back end rounds
// it alike.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "runtime/kernels.h"

namespace shardwise {

// These two are constexpr so that GPU kernels may call them.
constexpr void compute_totals(RankTotals& sum, const RankTotals* parts, size_t count) {
  const auto add_up = [&](ExactSum RankTotals::* member) {
    for (int place = 0; place <= ExactSum::nans; ++place) {
      int64_t all = 0;
      for (size_t part = 0; part < count; ++part) all += (parts[part].*member).digits[place];
      (sum.*member).digits[place] = all;
    }
  };
  add_up(&RankTotals::loss);
  add_up(&RankTotals::squares);
  add_up(&RankTotals::host_squares);
  uint8_t request = 0;
  for (size_t part = 0; part < count; ++part) request = std::max(request, parts[part].request);
  sum.request = request;
}

constexpr void compute_step_result(StepResult& result, const RankTotals* ranks, size_t count,
                                   const GradientScaling& scaling) {
  const auto digit = [=](ExactSum RankTotals::* sum, int place) {
    int64_t all = 0;
    for (size_t rank = 0; rank < count; ++rank) all += (ranks[rank].*sum).digits[place];
    return all;
  };
  for (int place = 0; place <= ExactSum::nans; ++place) result.loss.digits[place] = digit(&RankTotals::loss, place);
  const double squares = ExactSum::value_of(
      [&](int place) { return digit(&RankTotals::squares, place) + digit(&RankTotals::host_squares, place); });
  const double norm = std::sqrt(squares) / scaling.loss_scale;
  const double ratio = scaling.clip_norm > 0 ? (norm + 1e-6) / scaling.clip_norm : 1;
  result.norm = norm;
  result.verdict.factor = static_cast<float>(1 / (scaling.loss_scale * (ratio > 1 ? ratio : 1)));
  result.verdict.skip = norm < INFINITY && scaling.has_targets ? 0 : 1;
  uint8_t request = 0;
  for (size_t rank = 0; rank < count; ++rank) request = std::max(request, ranks[rank].request);
  result.request = request;
}

struct AdamFactors {
  explicit AdamFactors(const AdamStep& step)
      : penalty(static_cast<float>(step.decoupled ? 0 : step.weight_decay)),
        shrink(static_cast<float>(step.decoupled ? step.rate * step.weight_decay : 0)),
        first_share(static_cast<float>(1 - step.beta1)),
        second_share(static_cast<float>(1 - step.beta2)),
        step_size(static_cast<float>(step.rate / step.first_correction)),
        root_correction(static_cast<float>(1 / std::sqrt(step.second_correction))),
        epsilon(static_cast<float>(step.epsilon)) {}

  float penalty;  // of the weight, added to the gradient
  float shrink;   // of the weight, added to the step: 1 - rate * decay is often 1 in fp32
  float first_share;
  float second_share;
  float step_size;
  float root_correction;
  float epsilon;
};

}  // namespace shardwise
