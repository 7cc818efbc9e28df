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

// Of a training step, or of one wave of an evaluation.
double predict_step(const Job& job, const Deployment& deployment);

// What the planner may choose. It keeps the rest as the job has it.
struct SearchSpace {
  bool stage = false;
  bool offload_optimizer = false;
  bool offload_parameters = false;
  bool offload_activations = false;
  bool micro_batch = false;  // its rows, or its budget of tokens
  bool wave = false;
  bool one_wave = false;          // the wave is fixed, at whatever the accumulation becomes
  std::vector<bool> recompute{};  // by block
  bool tiles = false;
  bool shares = false;  // of the offloads that are free
  bool disk = false;    // those may put a share there
  bool groups = false;

  static SearchSpace everything(int blocks);  // but the disk
  // Whether `other` differs from `given` only in what is free.
  bool allows(const Strategy& given, const Strategy& other, int ranks) const;
};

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

// No prediction is good enough to be worth an offload or groups for less than this factor.
constexpr double worthwhile_speedup = 1.03;

// Returns the simplest strategy within that factor of the fastest, and then a few runners-up with other stages,
// offloads or groups; none if nothing fits. A runner-up's memory is that of its first waves, which can be a little too
// low.
std::vector<Choice> choose_strategy(const PlanningProblem& problem);

// The same question, but quicker, since it predicts no time.
bool any_strategy_fits(const PlanningProblem& problem);

// These two are for when nothing fits. The nearest strategy exceeds the limits least.
Choice nearest_strategy(const PlanningProblem& problem);

struct EnoughRanks {
  int ranks = 0;
  bool needs_larger_batch = false;  // to give each of those a sample
};
// The fewest, up to `most`. limits_on(n) gives each rank's limits when there are n of them.
std::optional<EnoughRanks> enough_ranks(const PlanningProblem& problem, int most,
                                        const std::function<MemoryLimits(int)>& limits_on);

// The most micro-batches in a step, since a timeline holds every pass of each, and so does the plan of one wave.
constexpr int64_t most_accumulation(int blocks) { return (1 << 19) / (blocks + 2); }

}  // namespace shardwise
