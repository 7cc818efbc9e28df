// Collectives between GPUs through NCCL, started up through the ranks' own communicator.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <memory>

#include "runtime/communicator.h"

namespace shardwise::cuda {

struct Connection {
  int gpu;
  cudaStream_t stream;
  std::chrono::duration<double> timeout;
};

// Every rank calls it. When it returns, NCCL has connected the usual routes, and taken its memory for them.
// A missed deadline, or a failure that NCCL's own threads report, ends the process: NCCL cannot be aborted safely while
// another thread may be inside it.
std::unique_ptr<Communicator> make_nccl_communicator(Communicator& ranks, const Connection& connection);

}  // namespace shardwise::cuda
