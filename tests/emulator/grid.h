// Runs a kernel's grid, a block at a time, with a fiber for each thread.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <span>

// NOLINTBEGIN(readability-identifier-naming): CUDA's names
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace shardwise::emulator {

struct KernelLaunch {
  const char* name;
  const void* kernel;
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
  void (*run_thread)(const void* arguments);
  std::span<const std::byte> arguments;
};

// A fault is recorded, not thrown.
void run_grid(const KernelLaunch& launch);
void allow_shared_memory(const void* kernel, int bytes);

// The rest is for a kernel's threads.

// Ends the kernel.
[[noreturn]] void kernel_fault(const char* what);
void* shared_memory_base();
bool on_stack(const void* address);
void block_barrier(int line);

// Each lane's operands, or null if it has left the kernel.
using Lanes = std::array<void*, 32>;
// Waits for the warp, and then `instruction` is carried out once for all its lanes.
void warp_instruction(unsigned mask, void (*instruction)(const Lanes&), void* operands);

// 16 bytes, from null zeros. They arrive when the thread waits for them, or on sm_75, which has no cp.async, at once.
void start_async_copy(void* to, const void* from);
void finish_async_copies();

}  // namespace shardwise::emulator
