// Runs each kernel on a device and on one CPU thread with the same inputs, and measures how far they differ.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace shardwise {

struct Finding {
  std::string name{};
  double error = 0;  // relative to the largest value
  double limit = 0;

  bool passed() const { return error <= limit; }
};

// Returns the workspace that a back end's kernels ask for.
using WorkspaceSize = std::function<int64_t(const KernelNeeds&)>;

// What is checked beside the kernels that every model needs.
struct CheckedKernels {
  std::vector<int64_t> head_sizes{};  // of attention
  bool tf32 = false;
  bool experts = false;
  int64_t delta_head_size = 0;  // 0: no DeltaNet
};

// It takes a few MiB beside the workspace, and frees them.
std::vector<Finding> check_kernels(Device& device, const WorkspaceSize& workspace_size, DType type,
                                   const CheckedKernels& which);

}  // namespace shardwise
