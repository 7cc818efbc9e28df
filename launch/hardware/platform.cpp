#include "launch/hardware/platform.h"

#include <algorithm>

#include "launch/hardware/back_end.h"
#include "sharding/job.h"

namespace shardwise {

int64_t Platform::workspace_bytes(const Model& model, const Strategy& strategy) const {
  return hardware.workspace_bytes(kernel_needs(model, strategy), threads);
}

Deployment Platform::deployment(const Strategy& strategy) const {
  Machine machine = figures.machine;
  if (strategy.precision.tf32 && figures.tf32_flops_per_s) {
    const DType type = strategy.precision.type;
    // Without a figure of its own, attention gains as much as the matrix multiplications that it is made of.
    const double gain = *figures.tf32_flops_per_s / machine.flops_per_s[DType::fp32];
    machine.attention_flops_per_s[type] =
        figures.tf32_attention_flops_per_s.value_or(gain * machine.attention_flops_per_s[DType::fp32]);
    machine.flops_per_s[type] = *figures.tf32_flops_per_s;
  }
  return {machine, strategy.precision.type, ranks, threads};
}

double Platform::processors() const {
  const Machine& machine = figures.machine;
  const double cores = static_cast<double>(machine.cores) / std::min(ranks, machine.ranks_per_host);
  return (machine.is_gpu ? 1 : std::min<double>(threads, cores)) * ranks;
}

std::optional<double> Platform::peak_flops_per_s(const Strategy& strategy) const {
  if (!figures_are_stated) return std::nullopt;
  return deployment(strategy).machine.flops_per_s.at(strategy.precision.type) / figures.matrix_efficiency *
         processors();
}

Platform read_platform(const Settings& settings, const std::optional<Hardware>& claimed,
                       const std::string& hardware_file, const RankInfo& info) {
  const std::string name = hardware_file.empty() ? settings.machine.hardware.value_or("") : hardware_file;
  const std::optional<HardwareFile> file = name.empty() ? std::nullopt : std::optional(open_hardware(name));
  const Hardware hardware = claimed ? *claimed : planned_hardware(settings, installed_cuda(), file);
  HardwareFile figures = file ? *file : nearest_hardware(hardware.gpu);

  Machine& machine = figures.machine;
  const bool running = info.local_ranks > 0;
  if (running) machine.ranks_per_host = info.local_ranks;
  if (!file && (running || !machine.is_gpu)) machine.cores = info.host_cores;
  const int planned_cores = std::max(1, machine.cores / std::min(info.ranks, machine.ranks_per_host));
  return {.rank = info.rank,
          .ranks = info.ranks,
          .hosts = running ? info.hosts : Hosts::filled(info.ranks, machine.ranks_per_host),
          .hardware = hardware,
          .figures = figures,
          .figures_are_stated = file.has_value(),
          .threads = static_cast<int>(settings.machine.threads.value_or(running ? info.cores : planned_cores)),
          .stall_timeout = read_stall_timeout(settings)};
}

}  // namespace shardwise
