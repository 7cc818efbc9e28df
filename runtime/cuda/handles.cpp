#include "runtime/cuda/handles.h"

#include <fmt/format.h>

#include "runtime/cuda/calls.h"
#include "runtime/io/text.h"

namespace shardwise::cuda {

OwnedStream make_stream(bool urgent) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "asking for stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least), "making a stream");
  return OwnedStream(stream);
}

OwnedEvent make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, (timed ? 0 : cudaEventDisableTiming) | cudaEventBlockingSync),
        "making an event");
  return OwnedEvent(event);
}

DeviceMemory allocate_on_device(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocating {} on the GPU", format_bytes(bytes)).c_str());
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault),
        fmt::format("pinning {} of host memory", format_bytes(bytes)).c_str());
  return PinnedMemory(static_cast<std::byte*>(memory));
}

}  // namespace shardwise::cuda
