#include "runtime/cuda/calls.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise::cuda {
namespace {

// For the errors whose own text does not say what to do.
const char* advice_on(cudaError_t status) {
  if (status == cudaErrorUnsupportedPtxVersion) {
    return "\nThis build has no machine code for this GPU, and the driver is too old to compile its PTX. Build on this "
           "host, add the GPU to CMAKE_CUDA_ARCHITECTURES, or update the driver.";
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
    return "\nThis build has no kernels for this GPU. Build on this host, or add the GPU to CMAKE_CUDA_ARCHITECTURES.";
  return "";
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(fmt::format("{} failed: {} (CUDA error {}){}", doing, cudaGetErrorString(status),
                                       static_cast<int>(status), advice_on(status)));
}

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
