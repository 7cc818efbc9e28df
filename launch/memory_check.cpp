#include "launch/memory_check.h"

#include <algorithm>

#include "launch/report.h"
#include "launch/strategy_config.h"
#include "runtime/error.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

// What a rank comes to hold beside its arenas after start-up: generated code, and the libraries' own buffers.
constexpr int64_t reserve_bytes = 64 << 20;

std::string what_is_exceeded(const Setup& setup, const MemoryUse& memory, const MemoryLimits& limits,
                             const std::optional<HostMemory>& host) {
  std::string text;
  const auto stated = [&](const char* key, const char* name, int64_t bytes, std::optional<int64_t> limit) {
    if (!limit || bytes <= *limit) return;
    text += fmt::format("{}: {} is {}, but a rank's {} arena needs {}, which is {} more.\n", setup.settings.origin(key),
                        key, format_bytes(*limit), name, format_bytes(bytes), format_bytes(bytes - *limit));
  };
  stated("memory_limit", "device", memory[Space::device].arena_bytes, limits.device);
  stated("host_memory_limit", "host", memory[Space::host].arena_bytes, limits.host);
  const int64_t both = memory[Space::device].arena_bytes + memory[Space::host].arena_bytes;
  if (host && both > limits.both) {
    text += fmt::format("a rank's two arenas need {}, but only {} is left for them: {} is free {}, for {}.\n",
                        format_bytes(both), format_bytes(limits.both.value_or(0)), format_bytes(host->free.bytes),
                        host->free.set_by_cgroup ? "within this job's cgroup limit" : "on this host",
                        counted(host->ranks, "rank"));
  }
  return text;
}

std::string advice(const Setup& setup, const MemoryLimits& limits) {
  const auto entry = [&](const Alternative& alternative) {
    std::string text = "\n ";
    for (const std::string& assignment :
         assignments_between(setup.job->strategy, alternative.strategy, setup.settings.resolved())) {
      text += " " + assignment;
    }
    return fmt::format("{}\n      ({})", text, arena_sizes(alternative.memory));
  };
  const Alternatives found = find_alternatives(*setup.job, limits);
  if (found.fitting.empty()) {
    return "No other strategy that was tried fits either. Use more hosts, shorter sequences or a smaller model." +
           (found.closest ? " The nearest is:" + entry(*found.closest) : "");
  }
  std::string text = "Each of these fits, with the same batch and precision:";
  for (const Alternative& alternative : found.fitting) text += entry(alternative);
  return text;
}

}  // namespace

void check_memory(const Setup& setup, const MemoryUse& memory, const std::optional<HostMemory>& host) {
  MemoryLimits limits = setup.limits;
  // On the CPU back end, the device arena is host memory too.
  if (host) limits.both = std::max<int64_t>(0, host->free.bytes / host->ranks - reserve_bytes);
  if (limits.excess(memory) == 0) return;
  refuse("{}\n{}\n\n{}", what_is_exceeded(setup, memory, limits, host), memory_table(memory), advice(setup, limits));
}

}  // namespace shardwise
