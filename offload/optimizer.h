// The optimizer's ops, wherever its state lives: gradients go down to the host, and AdamW runs beside its state
// while finished slices travel to the weights.
#pragma once

#include <cstdint>
#include <string>

#include "offload/transfer.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// This rank's share of one bucket. All but the weights lie in one space.
struct OptimizerShare {
  Region master{};
  Region first_moment{};
  Region second_moment{};
  Region weights{};     // in the model's type; in fp32 they may be the master weights themselves
  int64_t decayed = 0;  // weight decay applies to this many leading elements
};

class OptimizerOps {
 public:
  // Slices of `slice` elements cross between the spaces.
  OptimizerOps(Plan& plan, Space state_space, int64_t slice);

  // sums += gradient, from the device to the host. An absent `sums` is made, and starts as the gradient.
  void accumulate_on_host(const std::string& name, Region& sums, const Region& gradient);

  // `gradient` and `result` lie in the state's space. The step's AdamStep comes from the StepArguments.
  void update(const std::string& name, const OptimizerShare& share, const Region& gradient, const Region& result);

 private:
  Plan& plan_;
  int64_t slice_;
  Staging arriving_gradients_;
  Staging leaving_weights_;
};

}  // namespace shardwise
