// Predicts a step's time by playing its plan's streams against a machine's rates. All ranks are taken to be alike.
#pragma once

#include <vector>

#include "runtime/plan/machine.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/timeline.h"
#include "runtime/plan/waits.h"

namespace shardwise {

// A job on a machine.
struct Deployment {
  Machine machine{};
  DType type = DType::fp32;
  int ranks = 1;
  int threads = 1;  // of a rank

  // With the machine to itself.
  double seconds_of(Stream stream, const Cost& cost) const;
};

struct Prediction {
  double step_seconds = 0;    // from one run's result to the next's
  std::vector<Span> spans{};  // by op, in the later run
};

// Waits come from the data, and from taking each new buffer to reuse the memory of all that ended before it. No
// placement waits for more, and so a prediction does not jump with the luck of one.
Prediction simulate(const Plan& plan, const Deployment& deployment);

// With the waits of one placement instead.
Prediction simulate(const Plan& plan, const Waits& waits, const Deployment& deployment);

}  // namespace shardwise
