// All that shared code knows of the CUDA back end. It is a module, so the program starts where CUDA's libraries
// are missing, and a run on the CPU does not pay for loading them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/device.h"

namespace shardwise {

constexpr const char* cuda_queues_variable = "CUDA_DEVICE_MAX_CONNECTIONS";

struct Gpu {
  int index = 0;  // among those that this process sees
  std::string name{};
  std::string uuid{};
  int capability = 0;  // 75 for sm_75
  int64_t bytes = 0;
  std::string pci_address{};  // "0000:3b:00.0"

  bool bf16_matmul() const { return capability >= 80; }
};

// The driver would not pin a host arena. WSL2, for one, allows only a fraction of the RAM.
class PinningFailure : public std::runtime_error {
 public:
  PinningFailure(const std::string& message, int64_t most) : std::runtime_error(message), most_bytes(most) {}

  int64_t most_bytes;  // that it did pin
};

class GpuDevice : public Device {
 public:
  // What the kernels that run on this GPU were compiled for: 80 for sm_80.
  virtual int kernel_architecture() const = 0;
  virtual int64_t free_bytes() const = 0;
  // Every rank calls it. The result sends device memory on this device's comm stream, and leaves the rest to `ranks`.
  // It ends the process when collectives have stood still for `timeout`, and must be destroyed before the device is.
  virtual std::unique_ptr<Communicator> connect(Communicator& ranks, std::chrono::duration<double> timeout) = 0;
};

class CudaModule {
 public:
  virtual ~CudaModule() = default;

  virtual std::string versions() const = 0;
  // The visible GPUs. If there is none, it throws the reason.
  virtual std::vector<Gpu> gpus() const = 0;
  // `host` runs the ops of the host stream. Throws if this build has no kernels for the GPU.
  virtual std::unique_ptr<GpuDevice> open(const Gpu& gpu, std::unique_ptr<Device> host) const = 0;
};

// How a program finds and loads the CUDA module.
struct CudaSource {
  std::function<std::string()> obstacle{};  // why there can be no GPU, or nothing; it does not load the module
  std::function<const CudaModule&()> load{};
  // Whether the host has a driver and nobody has hidden the GPUs, so that a run on the CPU would be a surprise.
  std::function<bool()> expects_gpu = [] { return true; };
};

// libshardwise_cuda.so, beside the program, in its ../lib/shardwise, or in shardwise/ beside the library.
CudaSource installed_cuda();

}  // namespace shardwise

// The module's one exported symbol. Null if `version` is not its own, since only one build's classes match.
extern "C" const shardwise::CudaModule* shardwise_cuda_module(const char* version);
