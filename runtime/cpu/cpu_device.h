// The CPU back end. Its streams are threads, and its two arenas are separate, so it runs the same plans as a GPU.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

namespace shardwise {

struct CpuInfo {
  std::string instructions{};  // for people: "AVX-512 with bf16"
  bool bf16_matmul = false;
};

// Refuses a CPU without AVX2.
CpuInfo inspect_cpu();
std::string cpu_library_versions();

// The compute stream gets a pool of `threads`, and so does the host stream.
std::unique_ptr<Device> make_cpu_device(int threads);

}  // namespace shardwise
