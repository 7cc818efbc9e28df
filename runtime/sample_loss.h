// Losses on one score for each row: those of DPO, of reward models, of classifiers and of regression. The arithmetic is
// written once, for both back ends.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/tensor.h"

namespace shardwise {

struct SampleLoss {
  enum class Kind : uint8_t { preference, reward, classification, regression };

  // A pair has its chosen row first.
  constexpr int64_t rows_per_sample() const { return kind <= Kind::reward ? 2 : 1; }

  Kind kind = Kind::classification;
  // For DPO: its temperature, and the weights of its three losses on pairs.
  float beta = 0;
  float sigmoid = 0;
  float hinge = 0;
  float ipo = 0;
  float centering = 0;  // TRL's center_rewards_coefficient

  float gradient = 0;      // TermSum::gradient of the first term
  float sft_gradient = 0;  // For DPO: the same for the chosen row's cross-entropy.
};

// The terms of each kind of loss, in their order. The first is always the loss.
enum class PreferenceTerm : uint8_t {
  loss,
  chosen_reward,
  rejected_reward,
  accuracy,
  margin,
  chosen_log_probability,
  rejected_log_probability,
  sft
};
enum class RewardTerm : uint8_t { loss, accuracy, margin, mean_reward };
enum class ClassTerm : uint8_t { loss, accuracy };
constexpr int64_t most_sample_terms = 8;

// Every tensor is fp32, and all but `terms` are dense.
struct SampleScores {
  Tensor terms{};     // out: [most_sample_terms, samples], of which the kind's own rows are written
  Tensor gradient{};  // out: of the scores
  Tensor scores{};    // [rows, classes]. In DPO a row's score is the sum of its targets' cross-entropies.
  // [rows, 2]. The first column has the class, the value to predict, the pair's margin or the score under DPO's
  // reference model. The second has the number of the row's targets, which is 0 for a row without a label.
  Tensor facts{};
};

// The same as plain pointers, which a GPU kernel can take.
template <class Real>
struct SampleScorer {
  SampleScorer(const SampleScores& tensors, const SampleLoss& its_loss)
      : loss(its_loss),
        terms(tensors.terms.row<Real>()),
        gradient(tensors.gradient.row<Real>()),
        scores(tensors.scores.row<Real>()),
        facts(tensors.facts.row<Real>()),
        samples(tensors.terms.columns),
        term_stride(tensors.terms.stride),
        classes(tensors.scores.columns) {}

  constexpr void operator()(int64_t sample) const {
    switch (loss.kind) {
      case SampleLoss::Kind::preference: return preference(sample);
      case SampleLoss::Kind::reward: return reward(sample);
      case SampleLoss::Kind::classification: return classification(sample);
      case SampleLoss::Kind::regression: return regression(sample);
    }
  }

  template <class Term>
  constexpr void set(Term term, int64_t sample, Real value) const {
    terms[static_cast<int64_t>(term) * term_stride + sample] = value;
  }
  // -log(sigmoid(x)), and its derivative.
  static constexpr Real logistic_loss(Real x) { return x < 0 ? log1pf(expf(x)) - x : log1pf(expf(-x)); }
  static constexpr Real logistic_slope(Real x) { return -1 / (1 + expf(x)); }

  constexpr void preference(int64_t pair) const {
    const Real* score = scores + 2 * pair;
    const Real* fact = facts + 4 * pair;
    // The logarithms of the ratios between the model's probabilities and the reference's.
    const Real chosen = fact[0] - score[0];
    const Real rejected = fact[2] - score[1];
    const Real margin = loss.beta * (chosen - rejected);
    const Real gap = chosen / fact[1] - rejected / fact[3] - 1 / (2 * loss.beta);
    const Real slope = loss.beta * (loss.sigmoid * logistic_slope(margin) - (margin < 1 ? loss.hinge : 0));
    gradient[2 * pair] = loss.sft_gradient - loss.gradient * (slope + 2 * loss.ipo * gap / fact[1]);
    gradient[2 * pair + 1] = loss.gradient * (slope + 2 * loss.ipo * gap / fact[3]);
    set(PreferenceTerm::loss, pair,
        loss.sigmoid * logistic_loss(margin) + (margin < 1 ? loss.hinge * (1 - margin) : 0) + loss.ipo * gap * gap);
    set(PreferenceTerm::chosen_reward, pair, loss.beta * chosen);
    set(PreferenceTerm::rejected_reward, pair, loss.beta * rejected);
    set(PreferenceTerm::accuracy, pair, margin > 0 ? 1 : 0);
    set(PreferenceTerm::margin, pair, margin);
    set(PreferenceTerm::chosen_log_probability, pair, -score[0]);
    set(PreferenceTerm::rejected_log_probability, pair, -score[1]);
    set(PreferenceTerm::sft, pair, score[0]);
  }

  constexpr void reward(int64_t pair) const {
    const Real difference = scores[2 * pair] - scores[2 * pair + 1];
    const Real sum = scores[2 * pair] + scores[2 * pair + 1];
    const Real excess = difference - facts[4 * pair];
    gradient[2 * pair] = loss.gradient * (2 * loss.centering * sum + logistic_slope(excess));
    gradient[2 * pair + 1] = loss.gradient * (2 * loss.centering * sum - logistic_slope(excess));
    set(RewardTerm::loss, pair, logistic_loss(excess) + loss.centering * sum * sum);
    set(RewardTerm::accuracy, pair, difference > 0 ? 1 : 0);
    set(RewardTerm::margin, pair, difference);
    set(RewardTerm::mean_reward, pair, sum / 2);
  }

  constexpr void classification(int64_t row) const {
    const Real* logits = scores + row * classes;
    const auto label = static_cast<int64_t>(facts[2 * row]);
    const Real counts = facts[2 * row + 1];
    int64_t best = 0;
    for (int64_t one = 1; one < classes; ++one) best = logits[one] > logits[best] ? one : best;
    Real sum = 0;
    for (int64_t one = 0; one < classes; ++one) sum += expf(logits[one] - logits[best]);
    for (int64_t one = 0; one < classes; ++one) {
      const Real probability = expf(logits[one] - logits[best]) / sum;
      gradient[row * classes + one] = counts * loss.gradient * (probability - (one == label ? 1 : 0));
    }
    set(ClassTerm::loss, row, counts * (logits[best] - logits[label] + logf(sum)));
    set(ClassTerm::accuracy, row, best == label ? counts : 0);
  }

  constexpr void regression(int64_t row) const {
    const Real error = facts[2 * row + 1] * (scores[row] - facts[2 * row]);
    gradient[row] = 2 * loss.gradient * error;
    set(ClassTerm::loss, row, error * error);
  }

  SampleLoss loss;
  Real* terms;
  Real* gradient;
  const Real* scores;
  const Real* facts;
  int64_t samples;
  int64_t term_stride;
  int64_t classes;
};

}  // namespace shardwise
