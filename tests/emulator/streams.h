// Streams, events, and what the host may see of them.
//
// Work on device memory runs at its launch, and clocks say whether a real GPU had to run it in that order. Host
// code's accesses cannot be seen, so all that involves it happens as late as the rules allow instead: a host function
// runs, and a copy to the host arrives, only when something has waited for it.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <optional>

#include "emulator/clock.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers declare them
struct CUstream_st {
  int number = 0;
  int gpu = -1;  // none while it is not in use
  shardwise::emulator::Clock clock{};
};
struct CUevent_st {
  int gpu = 0;
  bool timed = false;
  std::optional<std::chrono::steady_clock::time_point> recorded{};
  shardwise::emulator::Clock clock{};
};
// NOLINTEND(readability-identifier-naming)

namespace shardwise::emulator {

cudaStream_t create_stream();
// Throws for anything but a live stream of the current GPU.
CUstream_st& checked(cudaStream_t stream);

// Puts an operation behind the stream's earlier ones.
Operation enqueue(cudaStream_t stream, const char* name);
// These are for take_work().
void count_bytes(size_t bytes);
void count_kernel(const char* name, size_t shared_bytes);
void count_tensor_core_product();
void count_product(int64_t m, int64_t n, int64_t k);

void enqueue_host_function(cudaStream_t stream, cudaHostFn_t function, void* argument);
void enqueue_copy(cudaStream_t stream, void* to, const void* from, size_t bytes, cudaMemcpyKind kind);

// The launching thread waits for all that `clock` covers.
void synchronize(const Clock& clock);
const Clock& host_clock();

}  // namespace shardwise::emulator
