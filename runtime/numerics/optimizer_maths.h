// The scalar arithmetic of AdamW, gradient clipping and the overflow check, written once so that every back end rounds
// it alike.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "runtime/kernels.h"

namespace shardwise {

// The totals of several ranks, each as a row of 64-bit words. Everything is constexpr so that GPU kernels may call it.
struct TotalsTable {
  static constexpr int64_t word_bytes = sizeof(int64_t);
  static constexpr int64_t request_word = offsetof(RankTotals, request) / word_bytes;
  static constexpr int64_t first_term_word = sizeof(RankTotals) / word_bytes;

  explicit TotalsTable(const Tensor& ranks)
      : words(ranks.row<int64_t>()), rows(ranks.rows), columns(ranks.columns / word_bytes) {}

  // An ExactSum's digits add up without a carry. Of the requests, the largest is taken.
  constexpr int64_t combined(int64_t column) const {
    int64_t all = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t word = words[row * columns + column];
      all = column == request_word ? std::max(all, word) : all + word;
    }
    return all;
  }

  constexpr void combine_into(int64_t* sum, int64_t first_column = 0) const {
    for (int64_t column = first_column; column < columns; ++column) sum[column - first_column] = combined(column);
  }

  constexpr void finalize(StepResult& result, int64_t* terms, const GradientScaling& scaling) const {
    constexpr int64_t host_squares_word = offsetof(RankTotals, host_squares) / word_bytes;
    const double squares =
        ExactSum::value_of([this](int place) { return combined(place) + combined(host_squares_word + place); });
    constexpr int64_t second_term_word = first_term_word + sizeof(ExactSum) / word_bytes;
    const double divisor = scaling.divides_by_second_term
                               ? ExactSum::value_of([this](int place) { return combined(second_term_word + place); })
                               : 1;
    const double scale = scaling.loss_scale * (divisor > 0 ? divisor : 1);
    const double norm = std::sqrt(squares) / scale;
    const double ratio = scaling.clip_norm > 0 ? (norm + 1e-6) / scaling.clip_norm : 1;
    result.norm = norm;
    result.verdict.factor = static_cast<float>(1 / (scale * (ratio > 1 ? ratio : 1)));
    result.verdict.skip = norm < INFINITY && scaling.has_targets && divisor > 0 ? 0 : 1;
    result.request = combined(request_word);
    combine_into(terms, first_term_word);
  }

  const int64_t* words;
  int64_t rows;
  int64_t columns;
};

// The words of the terms that follow a StepResult.
inline int64_t* terms_in(const Tensor& result) { return result.column_range(sizeof(StepResult), 0).row<int64_t>(); }

// As in torch.optim.Muon, a norm counts as at least 1e-7.
template <class Sum>
constexpr GradientVerdict unit_factor(const Sum& squares) {
  const double norm = std::sqrt(squares.value());
  return {static_cast<float>(1 / (norm > 1e-7 ? norm : 1e-7))};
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
