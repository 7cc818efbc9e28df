// Collectives between GPUs through NCCL, started up through the ranks' own communicator.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <memory>

#include "runtime/communicator.h"
#include "runtime/cuda/failure.h"

namespace shardwise::cuda {

struct Connection {
  int gpu;
  cudaStream_t stream;
  Failure& failure;  // gets a missed deadline, or what NCCL's own threads report
  std::chrono::duration<double> patience;
};

// Every rank calls it. When it returns, NCCL has taken the memory that it takes at first use.
std::unique_ptr<Communicator> make_nccl_communicator(Communicator& ranks, const Connection& connection);

}  // namespace shardwise::cuda
