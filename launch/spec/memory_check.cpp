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
MemoryLimits limits_of(const Setup& setup, const Room& room) {
  const MemoryLimits& stated = setup.limits;
  MemoryLimits limits;
  if (room.gpu)
    limits.device = std::max<int64_t>(0, *room.gpu - (stated.device || room.planned ? 0 : gpu_reserve_bytes));
  // On the CPU back end, the device arena is host memory too.
  if (room.host)
    (setup.hardware.gpu ? limits.host : limits.both) =
        std::max<int64_t>(0, room.host->bytes / room.ranks - reserve_bytes);
  return limits;
}

std::optional<int64_t> tighter(std::optional<int64_t> one, std::optional<int64_t> other) {
  if (one && other) return std::min(one, other);
  return one ? one : other;
}

std::string what_is_exceeded(const Setup& setup, const MemoryUse& memory, const Room& room) {
  const int64_t device = memory[Space::device].arena_bytes;
  const int64_t host = memory[Space::host].arena_bytes;
  std::string text;
  const auto stated = [&](const char* key, const char* name, int64_t bytes, std::optional<int64_t> limit) {
    if (!limit || bytes <= *limit) return;
    text += fmt::format("{}: {} is {}, but a rank's {} arena needs {}, which is {} more.\n", setup.settings.origin(key),
                        key, format_bytes(*limit), name, format_bytes(bytes), format_bytes(bytes - *limit));
  };
  stated("memory_limit", "device", device, setup.limits.device);
  stated("host_memory_limit", "host", host, setup.limits.host);

  const MemoryLimits left = limits_of(setup, room);
  if (left.device && device > left.device) {
    text += fmt::format(
        "a rank's device arena needs {}, but only {} is left for it: {} is free on its GPU{}.\n", format_bytes(device),
        format_bytes(left.device.value_or(0)), format_bytes(room.gpu.value_or(0)),
        setup.limits.device || room.planned ? "" : ", and without a memory_limit some is kept for CUDA and NCCL");
  }
  const int64_t needed = setup.hardware.gpu ? host : device + host;
  if (const int64_t limit = tighter(left.host, left.both).value_or(needed); room.host && needed > limit) {
    text += fmt::format("a rank's {} {}, but only {} is left for {}: {} is free {}, for {}.\n",
                        setup.hardware.gpu ? "host arena needs" : "two arenas need", format_bytes(needed),
                        format_bytes(limit), setup.hardware.gpu ? "it" : "them", format_bytes(room.host->bytes),
                        room.host->set_by_cgroup ? "within this job's cgroup limit"
                                                 : (room.planned ? "on the hardware file's host" : "on this host"),
                        counted(room.ranks, "rank"));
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

Room planned_room(const Setup& setup) {
  Room room{.ranks = std::min(setup.job->ranks, setup.figures.machine.ranks_per_host), .planned = true};
  if (!setup.hardware_file) return room;
  if (!setup.limits.device) room.gpu = setup.hardware_file->device_limit(setup.job->ranks);
  if (const auto bytes = setup.hardware_file->host_bytes; bytes && !setup.limits.host) room.host = FreeMemory{*bytes};
  return room;
}

MemoryLimits limits_within(const Setup& setup, const Room& room) {
  const MemoryLimits left = limits_of(setup, room);
  return {tighter(left.device, setup.limits.device), tighter(left.host, setup.limits.host), left.both};
}

void check_memory(const Setup& setup, const MemoryUse& memory, const Room& room) {
  const MemoryLimits limits = limits_within(setup, room);
  if (limits.excess(memory) == 0) return;
  refuse("{}\n{}\n\n{}", what_is_exceeded(setup, memory, room), memory_table(memory), advice(setup, limits));
}

}  // namespace shardwise
