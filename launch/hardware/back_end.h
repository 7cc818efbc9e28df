// The chosen hardware once it has been opened: a device, and the communicator for that device's memory.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "launch/hardware/hardware.h"
#include "runtime/check/kernel_check.h"

namespace shardwise {

// Kept free on a GPU: kernels load when first used, and NCCL may connect further channels for very long messages.
constexpr int64_t gpu_reserve_bytes = 512 << 20;

std::chrono::duration<double> read_stall_timeout(const Settings& settings);

class BackEnd {
 public:
  // Every rank calls it.
  BackEnd(const Hardware& hardware, int threads, Communicator& ranks, std::chrono::duration<double> stall_timeout);

  Device& device() const { return gpu_ ? *gpu_ : *cpu_; }
  Communicator& communicator() const { return between_gpus_ ? *between_gpus_ : ranks_; }
  std::optional<int64_t> free_gpu_bytes() const;

  // Where this rank lies among its host's NUMA nodes, for people; or nothing.
  const std::string& locality() const { return locality_; }
  int kernel_architecture() const { return gpu_ ? gpu_->kernel_architecture() : 0; }

  std::vector<Finding> check_kernels(DType type, const CheckedKernels& which) const;

 private:
  const Hardware& hardware_;
  int threads_;
  Communicator& ranks_;
  std::string locality_;
  std::unique_ptr<Device> cpu_;
  std::unique_ptr<GpuDevice> gpu_;
  std::unique_ptr<Communicator> between_gpus_;  // last, since it must be destroyed first
};

}  // namespace shardwise
