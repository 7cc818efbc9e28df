// The entry points of CUDA's runtime that shardwise uses. Any other fails to link.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstring>
#include <functional>

#include "emulator/emulator.h"
#include "emulator/faults.h"
#include "emulator/grid.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

using namespace shardwise::emulator;

namespace {

using Instant = std::chrono::steady_clock::time_point;

int64_t blocking_call_count = 0;

cudaError_t sticky_status() { return fault_message() != nullptr ? cudaErrorIllegalAddress : cudaSuccess; }

cudaError_t call(const std::function<void()>& body) {
  attempt(body);
  return sticky_status();
}

cudaError_t blocking_call(const std::function<void()>& body) {
  ++blocking_call_count;
  return call(body);
}

cudaError_t allocating(Kind kind, void** memory, size_t bytes) {
  const cudaError_t status = blocking_call([&] { *memory = allocate(kind, bytes); });
  return status == cudaSuccess && *memory == nullptr ? cudaErrorMemoryAllocation : status;
}

CUevent_st& checked(cudaEvent_t event) {
  require(event != nullptr && event->gpu == current_gpu(), "an event is used that belongs to another GPU");
  return *event;
}

}  // namespace

int64_t shardwise::emulator::blocking_calls() { return blocking_call_count; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetLastError() { return sticky_status(); }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorUnsupportedPtxVersion) return "the provided PTX was compiled with an unsupported toolchain.";
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return fault_message() != nullptr ? fault_message() : "invalid device ordinal";
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(visible_gpus().size());
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  if (gpu < 0 || gpu >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  *properties = {};
  const int number = visible_gpus()[gpu];
  fmt::format_to(properties->name, "emulated GPU {}", number);
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  const std::array<size_t, 2> uuid{std::hash<std::string>()(host.data()), static_cast<size_t>(number)};
  std::memcpy(properties->uuid.bytes, uuid.data(), sizeof(uuid));
  properties->pciBusID = number + 1;
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  properties->totalGlobalMem = memory_bytes();
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  current_gpu() = gpu;
  return sticky_status();
}
cudaError_t cudaGetDevice(int* gpu) {
  return call([&] { *gpu = current_gpu(); });
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*gpu*/) {
  return call([&] {
    const std::map<cudaDeviceAttr, int64_t> known{{cudaDevAttrMaxSharedMemoryPerBlockOptin, most_shared_bytes()},
                                                  {cudaDevAttrMultiProcessorCount, multiprocessors},
                                                  {cudaDevAttrComputeCapabilityMajor, capability() / 10},
                                                  {cudaDevAttrComputeCapabilityMinor, capability() % 10}};
    require(known.contains(attribute), "it lacks this attribute of a GPU");
    *value = static_cast<int>(known.at(attribute));
  });
}
cudaError_t cudaSetDeviceFlags(unsigned /*flags*/) {
  return call([] {});
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocating(Kind::device, memory, bytes); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return allocating(Kind::pinned, memory, bytes);
}
cudaError_t cudaFree(void* memory) {
  return blocking_call([&] { release(Kind::device, memory, host_clock()); });
}
cudaError_t cudaFreeHost(void* memory) {
  return blocking_call([&] { release(Kind::pinned, memory, host_clock()); });
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return blocking_call([&] {
    ++free_memory_readings();
    *free = free_device_bytes();
    *total = memory_bytes();
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return call([&] { enqueue_copy(stream, to, from, bytes, kind); });
}
cudaError_t cudaMemset2DAsync(void* memory, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream) {
  return call([&] {
    require(pitch >= width, "a memset's rows overlap");
    const Operation operation = enqueue(stream, "a memset");
    count_bytes(width * height);
    const DeviceAccess access;
    for (size_t row = 0; row < height; ++row) {
      std::byte* first = static_cast<std::byte*>(memory) + row * pitch;
      touch(operation, Use::write, Kind::device, first, width);
      std::memset(first, value, width);
    }
  });
}
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(memory, bytes, value, bytes, 1, stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return call([] {});
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  return blocking_call([&] { *stream = create_stream(); });
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const cudaError_t status = call([&] { checked(stream); });
  stream->gpu = -1;
  return status;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return blocking_call([&] { synchronize(checked(stream).clock); });
}
// Its answer orders nothing, since it is a watchdog that asks.
cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) {
  return call([] {});
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return call([&] { enqueue_host_function(stream, function, argument); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{current_gpu(), (flags & cudaEventDisableTiming) == 0}; });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return call([] {});
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    checked(event).clock = checked(stream).clock;
    event->recorded = std::chrono::steady_clock::now();
  });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (cudaEvent_t event : {start, end}) {
      Clock known = host_clock();
      known.join(checked(event).clock);
      require(event->timed && event->recorded && known.times == host_clock().times,
              "the time is asked of an event that keeps none, or that has not been waited for");
    }
    *milliseconds = std::chrono::duration<float, std::milli>(end->recorded.value_or(Instant{}) -
                                                             start->recorded.value_or(Instant{}))
                        .count();
  });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call([&] { checked(stream).clock.join(checked(event).clock); });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return blocking_call([&] { synchronize(checked(event).clock); });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return call([&] {
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, "it lacks this attribute of a kernel");
    allow_shared_memory(kernel, value);
  });
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  if (has_defect("driver")) return cudaErrorUnsupportedPtxVersion;
  return call([&] { attributes->ptxVersion = capability(); });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
