// Writes the ops that an Optimizer asks for, wherever its state lives. State on the disk is updated on the host, a
// slice at a time, while the finished slices travel to the weights.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "offload/disk_staging.h"
#include "offload/tensor_runs.h"
#include "runtime/optimizer.h"

namespace shardwise {

// The arrays of this rank's share of one bucket, or of a slice of that share.
struct UpdateShare {
  struct State {
    Region values{};
    int64_t block = 1;
  };

  UpdateShare slice(int64_t first, int64_t count) const;

  Region master{};
  Region gradient{};
  Region weights{};  // in the model's type. They may be the master weights themselves
  std::vector<State> states{};
  TensorRuns runs{};
};

class UpdateWriter final : UpdateOps {
 public:
  // The step's GradientVerdict, on the device and on the host.
  struct Verdicts {
    Region on_device{};
    Region on_host{};
  };

  // Slices of `slice` elements cross between the device and the host.
  UpdateWriter(Plan& plan, DiskStaging& disk, const Model& model, int64_t slice, const Verdicts& verdicts);

  // The learning rate comes from the StepArguments.
  void write(const Optimizer& optimizer, std::string bucket_name, UpdateShare share);
  // One fused call for a share whose state lives in the space `home`. The share may lack its master weights.
  void write_fused(std::string bucket_name, UpdateShare share, Space home,
                   std::function<void(const UpdateSlice&, const FusedUpdate&)> call);

 private:
  struct Kernel {
    std::function<void(const UpdateSlice&, const FusedUpdate&)> call;
    Space space;  // where it runs: the device or the host
    bool writes_gradient = false;
  };

  void on_host(std::function<void(const UpdateSlice&)> call) override;
  void fused(std::function<void(const UpdateSlice&, const FusedUpdate&)> call) override;

  void write_slices(const Kernel& kernel);
  void write_slice(const Kernel& kernel, UpdateShare part);
  void write_op(const Kernel& kernel, const UpdateShare& part);

  Plan& plan_;
  DiskStaging& disk_;
  const Model& model_;
  int64_t slice_;
  Verdicts verdicts_;
  Staging weights_on_device_;  // for new weights on their way to another tier
  Staging weights_on_host_;
  std::deque<Staging> arrays_on_host_;  // one for each array that on_host() brings from the device
  std::string name_;                    // of the bucket that is being written
  UpdateShare share_;
};

}  // namespace shardwise
