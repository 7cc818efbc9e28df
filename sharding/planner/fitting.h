// Makes one candidate fit into memory, and says what it then costs.
//
// A candidate is a strategy without its recompute levels. Those are counted in raises, each of which lifts one block by
// one level. More raises take less memory and more time, so a candidate is best with the fewest raises that fit.
#pragma once

#include <map>
#include <optional>

#include "sharding/planner/lower_bounds.h"
#include "sharding/planner/tiers.h"

namespace shardwise {

struct Candidate {
  // Candidates of one family differ only in their micro-batches, waves and tiles.
  int family() const;

  Strategy strategy;
  Space overflow = Space::device;  // where offloaded state goes if the host cannot hold all of it
};

// By the quick lower bound on memory, or by placing the plans.
enum class Accuracy : uint8_t { lower_bound, exact };

struct Fit {
  Strategy strategy;  // with the shares of its offloads, but without its recompute levels
  int64_t raises = 0;
};

class Fitter {
 public:
  Fitter(const PlanningProblem& problem, int ranks);
  Fitter(const Fitter&) = delete;
  Fitter& operator=(const Fitter&) = delete;

  const PlanningProblem& problem() const { return problem_; }
  const LowerBounds& bounds() const { return bounds_; }
  int ranks() const { return ranks_; }

  int64_t most_raises() const { return trains() ? (recompute_levels - 1) * free_blocks_ : 0; }
  Strategy raised(Strategy strategy, int64_t raises) const;

  // Whether the host has a limit, and the planner may move some of this strategy's offloaded state elsewhere.
  bool may_overflow_host(const Strategy& strategy) const;
  // Returns the candidate with the shares that let its host fit. A candidate that was meant to overflow to the disk,
  // and turns out not to need it, gets none.
  std::optional<Strategy> with_host_fitted(const Candidate& candidate, Accuracy accuracy) const;
  // The same with its fewest raises that fit. None if no number does.
  std::optional<Fit> fit(const Candidate& candidate, Accuracy accuracy) const;
  // Uses spare device memory to offload less, if that is faster.
  Choice with_device_filled(Choice choice) const;
  bool can_move_shares(const Strategy& strategy) const { return tiers_.can_move(strategy); }

  // The memory of all of a strategy's plans.
  MemoryUse memory_of(const Strategy& strategy) const;
  // The same with a step cut down to its first waves. The later waves seldom need more.
  MemoryUse memory_of_first_waves(const Strategy& strategy) const;
  // As predict_step().
  double step_seconds(const Strategy& strategy) const;
  // For all the samples of a step, so that evaluations with waves of any size can be compared.
  double batch_seconds(const Strategy& strategy) const;

 private:
  template <class Answer>
  using Answers = std::vector<std::pair<Strategy, Answer>>;

  bool trains() const { return problem_.job.mode() == Mode::train; }

  const PlanningProblem& problem_;
  int ranks_;
  LowerBounds bounds_;
  int64_t free_blocks_;
  TierSearch tiers_;
  // The search comes back to many strategies, and each answer costs a plan.
  mutable std::map<std::pair<StorageKey, int64_t>, MemoryUse> outside_steps_;  // also by the size of a micro-batch
  mutable Answers<MemoryUse> first_waves_;
  mutable Answers<double> seconds_;
};

}  // namespace shardwise
