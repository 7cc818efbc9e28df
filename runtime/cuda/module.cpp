// The module's entry: the libraries' versions, and the GPUs that this process sees.
#include <cublasLt.h>
#include <nccl.h>

#include <string_view>

#include "runtime/cuda/calls.h"
#include "runtime/cuda/cuda_device.h"
#include "runtime/cuda/cudnn/library.h"
#include "runtime/cuda/versions.h"
#include "runtime/error.h"
#include "runtime/gpu.h"

namespace shardwise::cuda {
namespace {

std::string cuda_version(int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); }

std::string describe_cudnn() {
  try {
    return "cuDNN " + cudnn_version();
  } catch (const InputError&) {
    return "no cuDNN";
  }
}

Gpu describe(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking for a GPU's properties");
  std::string uuid;
  for (const char byte : properties.uuid.bytes) uuid += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return {index,
          properties.name,
          uuid,
          10 * properties.major + properties.minor,
          static_cast<int64_t>(properties.totalGlobalMem),
          fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID, properties.pciDeviceID)};
}

class Module final : public CudaModule {
 public:
  std::string versions() const override {
    int runtime = 0;
    int driver = 0;
    int nccl = 0;
    cudaRuntimeGetVersion(&runtime);
    cudaDriverGetVersion(&driver);
    ncclGetVersion(&nccl);
    return fmt::format("CUDA {} on a driver for {}, cuBLASLt {}, NCCL {}, {}", cuda_version(runtime),
                       cuda_version(driver), library_version(cublasLtGetVersion()), library_version(nccl),
                       describe_cudnn());
  }

  std::vector<Gpu> gpus() const override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver) {
      throw std::runtime_error(
          fmt::format("the NVIDIA driver is too old for this build's CUDA {}", cuda_version(CUDART_VERSION)));
    }
    check(status, "looking for GPUs");
    std::vector<Gpu> all(count);
    for (int index = 0; index < count; ++index) all[index] = describe(index);
    return all;
  }

  std::unique_ptr<GpuDevice> open(const Gpu& gpu, std::unique_ptr<Device> host) const override {
    return make_device(gpu, std::move(host));
  }
};

}  // namespace
}  // namespace shardwise::cuda

__attribute__((visibility("default"))) const shardwise::CudaModule* shardwise_cuda_module(const char* version) {
  static const shardwise::cuda::Module module;
  return std::string_view(version) == SHARDWISE_VERSION ? &module : nullptr;
}
