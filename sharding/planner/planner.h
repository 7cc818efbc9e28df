// The search for the strategy with the shortest predicted step that fits. It serves `strategy: "auto"`, and the advice
// when a stated strategy does not fit. The global batch and the precision never change.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/plan/simulator.h"
#include "sharding/job.h"
#include "sharding/planner/memory_limits.h"

namespace shardwise {

// Predicts the seconds of a training step, or of one wave of an evaluation.
double predict_step(const Job& job, const Deployment& deployment);

// What the planner may choose. It keeps the rest as the job has it.
struct SearchSpace {
  bool stage = false;
  bool offload_optimizer = false;
  bool offload_parameters = false;
  bool offload_activations = false;
  bool micro_batch = false;  // its number of rows, or its budget of tokens
  bool wave = false;
  bool one_wave = false;          // The wave is the whole accumulation, whatever that becomes.
  std::vector<bool> recompute{};  // by block
  bool tiles = false;
  bool shares = false;  // how much each free offload moves
  bool disk = false;    // A free offload may put a share on the disk.
  bool groups = false;

  // Leaves every choice open, but does not allow a disk.
  static SearchSpace everything(int blocks);
  // Whether `other` differs from `given` only in what is free.
  bool allows(const Strategy& given, const Strategy& other, int ranks) const;
};

// All the members of a strategy that the planner can choose, as numbers that can be sent to other ranks.
using ChosenValues = std::vector<std::vector<double>>;
ChosenValues chosen_values(const Strategy& strategy);
Strategy with_chosen_values(Strategy strategy, const ChosenValues& values);

struct PlanningProblem {
  const Job& job;
  SearchSpace search_space;
  MemoryLimits limits;
  Deployment deployment;
  std::function<int64_t(const Strategy&)> workspace_bytes;
};

struct Choice {
  Strategy strategy{};
  MemoryUse memory{};
  double step_seconds = 0;
};

// Predictions are too rough to justify an offload or sharding groups for a smaller gain than this factor.
constexpr double worthwhile_speedup = 1.03;

// Returns the simplest strategy within that factor of the fastest, and then a few runners-up with other stages,
// offloads or groups; none if nothing fits. A runner-up's memory is that of its first waves, which can be a little too
// low.
std::vector<Choice> choose_strategy(const PlanningProblem& problem);

// Quicker than choose_strategy(), since it predicts no time.
bool any_strategy_fits(const PlanningProblem& problem);

// For when nothing fits: the strategy that exceeds the limits least.
Choice nearest_strategy(const PlanningProblem& problem);

struct EnoughRanks {
  int ranks = 0;
  bool needs_larger_batch = false;  // so that each rank gets a sample
};
// Finds the fewest ranks, up to `most`, on which a strategy fits. limits_on(n) gives each rank's limits when there are
// n of them.
std::optional<EnoughRanks> enough_ranks(const PlanningProblem& problem, int most,
                                        const std::function<MemoryLimits(int)>& limits_on);

// The most micro-batches in a step. There is a limit because a timeline, and the plan of a single wave, list every
// pass.
constexpr int64_t most_accumulation(int blocks) { return (1 << 19) / (blocks + 2); }

}  // namespace shardwise
