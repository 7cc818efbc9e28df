#include "runtime/cuda/calls.h"

#include "runtime/error.h"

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

}  // namespace shardwise::cuda
