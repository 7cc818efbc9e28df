#include "launch/spec/memory_check.h"

#include <algorithm>

#include "launch/hardware/back_end.h"
#include "launch/spec/report.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// What a rank comes to hold beside its arenas after start-up: generated code, and the libraries' own buffers.
constexpr int64_t reserve_bytes = 64 << 20;

// What the machine leaves for the arenas. Whoever states a memory_limit has chosen the GPU's reserve.
MemoryLimits limits_of(const RunSpec& spec, const AvailableMemory& available) {
  const MemoryLimits& stated = spec.limits;
  MemoryLimits limits;
  if (available.gpu)
    limits.device = std::max<int64_t>(0, *available.gpu - (stated.device || available.planned ? 0 : gpu_reserve_bytes));
  // On the CPU back end, the device arena is host memory too.
  if (available.host)
    (spec.hardware.gpu ? limits.host : limits.both) =
        std::max<int64_t>(0, available.host->bytes / available.ranks - reserve_bytes);
  return limits;
}

std::optional<int64_t> tighter(std::optional<int64_t> one, std::optional<int64_t> other) {
  if (one && other) return std::min(one, other);
  return one ? one : other;
}

std::string what_is_exceeded(const RunSpec& spec, const MemoryUse& memory, const AvailableMemory& available) {
  const int64_t device = memory[Space::device].arena_bytes;
  const int64_t host = memory[Space::host].arena_bytes;
  std::string text;
  const auto stated = [&](const char* key, const char* name, int64_t bytes, std::optional<int64_t> limit) {
    if (!limit || bytes <= *limit) return;
    text += fmt::format("{}: {} is {}, but a rank's {} arena needs {}, which is {} more.\n", spec.config.origin(key),
                        key, format_bytes(*limit), name, format_bytes(bytes), format_bytes(bytes - *limit));
  };
  stated("memory_limit", "device", device, spec.limits.device);
  stated("host_memory_limit", "host", host, spec.limits.host);

  const MemoryLimits left = limits_of(spec, available);
  if (left.device && device > left.device) {
    text += fmt::format(
        "a rank's device arena needs {}, but only {} is left for it: {} is free on its GPU{}.\n", format_bytes(device),
        format_bytes(left.device.value_or(0)), format_bytes(available.gpu.value_or(0)),
        spec.limits.device || available.planned ? "" : ", and without a memory_limit some is kept for CUDA and NCCL");
  }
  const int64_t needed = spec.hardware.gpu ? host : device + host;
  if (const int64_t limit = tighter(left.host, left.both).value_or(needed); available.host && needed > limit) {
    text += fmt::format("a rank's {} {}, but only {} is left for {}: {} is free {}, for {}.\n",
                        spec.hardware.gpu ? "host arena needs" : "two arenas need", format_bytes(needed),
                        format_bytes(limit), spec.hardware.gpu ? "it" : "them", format_bytes(available.host->bytes),
                        available.host->set_by_cgroup
                            ? "within this job's cgroup limit"
                            : (available.planned ? "on the hardware file's host" : "on this host"),
                        counted(available.ranks, "rank"));
  }
  return text;
}

std::string advice(const RunSpec& spec, const MemoryLimits& limits) {
  const auto entry = [&](const Alternative& alternative) {
    std::string text = "\n ";
    for (const std::string& assignment :
         assignments_between(spec.job->strategy, alternative.strategy, spec.config.resolved())) {
      text += " " + assignment;
    }
    return fmt::format("{}\n      ({})", text, arena_sizes(alternative.memory));
  };
  const Alternatives found = find_alternatives(*spec.job, limits);
  if (found.fitting.empty()) {
    return "No other strategy that was tried fits either. Use more hosts, shorter sequences or a smaller model." +
           (found.closest ? " The nearest is:" + entry(*found.closest) : "");
  }
  std::string text = "Each of these fits, with the same batch and precision:";
  for (const Alternative& alternative : found.fitting) text += entry(alternative);
  return text;
}

}  // namespace

AvailableMemory planned_memory(const RunSpec& spec) {
  AvailableMemory available{.ranks = std::min(spec.job->ranks, spec.figures.machine.ranks_per_host), .planned = true};
  if (!spec.hardware_file) return available;
  if (!spec.limits.device) available.gpu = spec.hardware_file->device_limit(spec.job->ranks);
  if (const auto bytes = spec.hardware_file->host_bytes; bytes && !spec.limits.host)
    available.host = FreeMemory{*bytes};
  return available;
}

MemoryLimits limits_within(const RunSpec& spec, const AvailableMemory& available) {
  const MemoryLimits left = limits_of(spec, available);
  return {tighter(left.device, spec.limits.device), tighter(left.host, spec.limits.host), left.both};
}

void check_memory(const RunSpec& spec, const MemoryUse& memory, const AvailableMemory& available) {
  const MemoryLimits limits = limits_within(spec, available);
  if (limits.excess(memory) == 0) return;
  refuse("{}\n{}\n\n{}", what_is_exceeded(spec, memory, available), memory_table(memory), advice(spec, limits));
}

}  // namespace shardwise
