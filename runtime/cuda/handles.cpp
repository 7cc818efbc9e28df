#include "runtime/cuda/handles.h"

#include <fmt/format.h>

#include "runtime/cuda/calls.h"
#include "runtime/gpu.h"
#include "runtime/io/text.h"

namespace shardwise::cuda {
namespace {

// Null if there is not enough memory that may be pinned.
PinnedMemory try_pinning(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // or the next launch would report it again
    return nullptr;
  }
  check(status, fmt::format("pinning {} of host memory", format_bytes(bytes)).c_str());
  return PinnedMemory(static_cast<std::byte*>(memory));
}

}  // namespace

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
  if (PinnedMemory memory = try_pinning(bytes)) return memory;
  int64_t most = 0;
  for (int64_t step = bytes / 2; step >= 64 << 10 && step > most / 32; step /= 2)
    most += try_pinning(most + step) ? step : 0;
  throw PinningFailure(
      fmt::format("CUDA would not pin {} of host memory, but only about {}.", format_bytes(bytes), format_bytes(most)),
      most);
}

}  // namespace shardwise::cuda
