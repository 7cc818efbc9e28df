#include "support/back_end.h"

#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/cuda/workspace.h"
#include "runtime/gpu.h"
#include "runtime/io/file.h"

namespace shardwise {

bool tests_gpu() { return environment("TEST_DEVICE") == "cuda"; }

bool program_is_emulated() { return environment("TEST_PROGRAM").ends_with("-emulated"); }

int test_gpus() { return environment("TEST_GPUS").empty() ? INT32_MAX : std::stoi(environment("TEST_GPUS")); }

bool has_bf16() { return !tests_gpu() || installed_cuda().load().gpus().front().bf16_matmul(); }

std::unique_ptr<Device> make_test_device(int threads) {
  if (!tests_gpu()) return make_cpu_device(threads);
  const auto cuda = installed_cuda();
  const CudaModule& module = cuda.load();
  return module.open(module.gpus().front(), make_cpu_device(threads));
}

int64_t test_workspace_bytes(const KernelNeeds& needs, int threads) {
  return tests_gpu() ? cuda::workspace_bytes(needs) : cpu_workspace_bytes(needs, threads);
}

}  // namespace shardwise
