// The optimizer's ops, wherever its state lives. AdamW runs beside that state, or on the host for state on the disk,
// while finished slices travel to the weights.
#pragma once

#include <cstdint>
#include <string>

#include "offload/disk_staging.h"
#include "offload/tensor_runs.h"

namespace shardwise {

// This rank's share of one bucket. The moments and the gradient lie in one space.
struct OptimizerShare {
  Region master{};  // there too, unless they are the weights
  Region exp_avg{};
  Region exp_avg_sq{};
  Region gradient{};
  Region weights{};     // in the model's type; they may be the master weights themselves
  int64_t decayed = 0;  // weight decay applies to this many leading elements
  TensorRuns runs{};
};

class OptimizerOps {
 public:
  // Slices of `slice` elements cross between the device and the host. The two results are copies of one StepResult.
  OptimizerOps(Plan& plan, DiskStaging& disk, int64_t slice, const Region& device_result, const Region& host_result);

  // The step's AdamStep comes from the StepArguments.
  void update(const std::string& name, const OptimizerShare& share);

 private:
  void adamw(const std::string& name, const OptimizerShare& share);
  void update_slice(const std::string& name, OptimizerShare part);

  Plan& plan_;
  DiskStaging& disk_;
  int64_t slice_;
  Region device_result_;
  Region host_result_;
  Staging leaving_device_;  // these two are for new weights
  Staging leaving_host_;
};

}  // namespace shardwise
