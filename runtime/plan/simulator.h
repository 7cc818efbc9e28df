// Predicts a step's time by playing its plan's streams against a machine's rates. All ranks are taken to be alike.
// The plan must have no loop.
#pragma once

#include <vector>

#include "runtime/plan/machine.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/timeline.h"
#include "runtime/plan/waits.h"

namespace shardwise {

// A machine, with the precision, the ranks and the threads that a job uses on it.
struct Deployment {
  Machine machine{};
  DType type = DType::fp32;
  int ranks = 1;
  int threads = 1;  // of a rank

  // The time that an op takes if nothing else is running.
  double seconds_of(Stream stream, const Cost& cost) const;
};

struct Prediction {
  double step_seconds = 0;    // from one run's result to the next's
  std::vector<Span> spans{};  // by op, in the later run
};

// Ops wait for their data, and each new buffer is assumed to reuse the memory of all buffers that ended before it. No
// real placement needs more waits than that, so a prediction does not depend on where buffers happen to land.
Prediction simulate(const Plan& plan, const Deployment& deployment);

// The same with the waits of one real placement.
Prediction simulate(const Plan& plan, const Waits& waits, const Deployment& deployment);

}  // namespace shardwise
