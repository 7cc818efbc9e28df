// What changes from one run of a step's plan to the next. Ops read it at launch, so the plan itself is fixed.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/kernels.h"
#include "runtime/samples.h"

namespace shardwise {

// Consecutive samples, laid end to end. There may be none.
struct Rows {
  int64_t first_sample = 0;
  std::vector<int32_t> offsets{0};

  int64_t tokens() const { return offsets.back(); }
};

struct StepArguments {
  const Samples* samples = nullptr;
  std::vector<Rows> micro_batches{};  // this rank's
  uint64_t noise_key = 0;
  float loss_weight = 0;  // the loss scale over the step's count of targets
  Judging judging{};
  AdamStep adam{};
  PredictionSink on_prediction{};  // optional
};

}  // namespace shardwise
