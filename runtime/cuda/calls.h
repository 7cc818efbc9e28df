// Checked calls of the CUDA runtime. Every kernel file includes this, so it stays free of the standard library.
#pragma once

#include <cuda_runtime_api.h>

namespace shardwise::cuda {

// Throws "`doing` failed: ..." for anything but success.
void check(cudaError_t status, const char* doing);

}  // namespace shardwise::cuda
