// One GPU: its streams, events and memory.
#pragma once

#include <memory>

#include "runtime/gpu.h"

namespace shardwise::cuda {

// The calling thread becomes the launching thread.
std::unique_ptr<GpuDevice> make_device(const Gpu& gpu, std::unique_ptr<Device> host);

}  // namespace shardwise::cuda
