#include "launch/hardware/back_end.h"

#include "runtime/cpu/numa.h"

namespace shardwise {

std::chrono::duration<double> read_stall_timeout(const Settings& settings) {
  return std::chrono::duration<double>(*settings.machine.stall_timeout);
}

BackEnd::BackEnd(const Hardware& hardware, int threads, Communicator& ranks,
                 std::chrono::duration<double> stall_timeout)
    : hardware_(hardware), threads_(threads), ranks_(ranks) {
  if (hardware.gpu) locality_ = bind_near_gpu(hardware.gpu->pci_address, threads, ranks);
  fail_together(ranks, [&] {
    cpu_ = make_cpu_device(threads);
    if (hardware.gpu) gpu_ = hardware.module->open(*hardware.gpu, std::move(cpu_));
  });
  if (gpu_ && ranks.ranks() > 1) between_gpus_ = gpu_->connect(ranks, stall_timeout);
}

std::optional<int64_t> BackEnd::free_gpu_bytes() const {
  return gpu_ ? std::optional(gpu_->free_bytes()) : std::nullopt;
}

std::vector<Finding> BackEnd::check_kernels(DType type, const CheckedKernels& which) const {
  return shardwise::check_kernels(
      device(), [&](const KernelNeeds& needs) { return hardware_.workspace_bytes(needs, threads_); }, type, which);
}

}  // namespace shardwise
