// The Kernels of one CUDA stream.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/cuda/calls.h"
#include "runtime/cuda/handles.h"

#include "runtime/kernels.h"

namespace shardwise::cuda {

// `copies` is the one direction in which this stream copies.
std::unique_ptr<Kernels> make_kernels(cudaStream_t stream, cudaMemcpyKind copies, int64_t& optimizer_launches);

}  // namespace shardwise::cuda
