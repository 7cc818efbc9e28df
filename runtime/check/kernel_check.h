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

// Attention is tried with each head size, and with `tf32` the fp32 matrix multiplications in that mode too. It takes a
// few MiB beside the workspace, and frees them.
std::vector<Finding> check_kernels(Device& device, const WorkspaceSize& workspace_size, DType type,
                                   const std::vector<int64_t>& head_sizes, bool tf32);

}  // namespace shardwise
