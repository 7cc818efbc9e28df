#include "launch/spec/memory_check.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "launch/hardware/back_end.h"
#include "launch/spec/report.h"
#include "launch/spec/shortfall.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// What a rank comes to hold beside its arenas after start-up: generated code, and the libraries' own buffers.
constexpr int64_t reserve_bytes = 64 << 20;

// What a host of this size has free, after the operating system and its services.
FreeMemory left_by_system(int64_t host_bytes) {
  return {host_bytes - std::min(host_bytes / 4, (int64_t{2} << 30) + host_bytes / 50)};
}

std::optional<int64_t> tighter(std::optional<int64_t> one, std::optional<int64_t> other) {
  if (one && other) return std::min(one, other);
  return one ? one : other;
}

// What the machine leaves for the arenas. Whoever states a memory_limit has chosen the GPU's reserve.
MemoryLimits limits_of(const RunSpec& spec, const AvailableMemory& available) {
  MemoryLimits limits;
  if (available.gpu)
    limits.device =
        std::max<int64_t>(0, *available.gpu - (spec.limits.device || available.planned ? 0 : gpu_reserve_bytes));
  // On the CPU back end, the device arena is host memory too.
  if (available.host)
    (spec.platform.hardware.gpu ? limits.host : limits.both) =
        std::max<int64_t>(0, available.host->bytes / available.ranks - reserve_bytes);
  if (available.disk) limits.disk = *available.disk / available.ranks;
  return limits;
}

std::string what_is_exceeded(const RunSpec& spec, const MemoryUse& memory, const AvailableMemory& available) {
  const int64_t device = memory[Space::device].arena_bytes;
  const int64_t host = memory[Space::host].arena_bytes;
  const int64_t disk = memory[Space::disk].arena_bytes;
  std::string text;
  const auto check_limit = [&](const Setting<int64_t>& limit, const char* name, int64_t bytes) {
    if (bytes <= limit.value_or(INT64_MAX)) return;
    text += fmt::format("{}: {} is {}, but a rank's {} arena needs {}, which is {} more.\n", limit.origin(),
                        limit.key(), format_bytes(*limit), name, format_bytes(bytes), format_bytes(bytes - *limit));
  };
  const MachineSettings& machine = spec.settings.machine;
  check_limit(machine.memory_limit, "device", device);
  check_limit(machine.host_memory_limit, "host", host);
  check_limit(machine.disk_limit, "disk", disk);

  const MemoryLimits left = limits_of(spec, available);
  if (left.device && device > left.device) {
    text += fmt::format(
        "a rank's device arena needs {}, but only {} is left for it: {} is free on its GPU{}.\n", format_bytes(device),
        format_bytes(left.device.value_or(0)), format_bytes(available.gpu.value_or(0)),
        spec.limits.device || available.planned ? "" : ", and without a memory_limit some is kept for CUDA and NCCL");
  }
  const int64_t needed = spec.platform.hardware.gpu ? host : device + host;
  if (const int64_t limit = tighter(left.host, left.both).value_or(needed); available.host && needed > limit) {
    text += fmt::format(
        "a rank's {} {}, but only {} is left for {}: {} is free {}, for {}.\n",
        spec.platform.hardware.gpu ? "host arena needs" : "two arenas need", format_bytes(needed), format_bytes(limit),
        spec.platform.hardware.gpu ? "it" : "them", format_bytes(available.host->bytes),
        available.host->set_by_cgroup
            ? "within this job's cgroup limit"
            : (available.host_is_assumed ? "on the hardware file's host (see --host-memory)" : "on this host"),
        counted(available.ranks, "rank"));
  }
  if (available.pinned && host > available.pinned) {
    text += fmt::format(
        "a rank's host arena needs {}, but CUDA pins only about {} for it. WSL2 and some containers limit pinned "
        "memory.\n"
        "Offload less, or with `strategy: \"auto\"` pass --set host_memory_limit={}.\n",
        format_bytes(host), format_bytes(available.pinned.value_or(0)), available.pinned.value_or(0));
  }
  if (left.disk && disk > left.disk) {
    text += fmt::format("a rank's disk arena needs {}, but nvme_path {} has only {} free, for {}.\n",
                        format_bytes(disk), spec.nvme_path.value_or("").string(),
                        format_bytes(available.disk.value_or(0)), counted(available.ranks, "rank"));
  }
  if (const int64_t buffer = memory[Space::host][Purpose::checkpoint]; buffer > 0)
    text += fmt::format("Of the host arena, save_in_background takes {}.\n", format_bytes(buffer));
  return text;
}

// The planner's fastest strategies that fit, as --set arguments.
std::string advice(const RunSpec& spec, const AvailableMemory& available, const MemoryLimits& limits) {
  const Strategy& given = spec.job->strategy;
  const SearchSpace search_space = narrowed(SearchSpace::everything(spec.job->model.block_count()), given,
                                            spec.model.description, spec.nvme_path.has_value());
  const PlanningProblem problem = planning_problem(spec.platform, *spec.job, search_space, limits);
  std::string entries;
  for (const Choice& choice : choose_strategy(problem)) {
    const MemoryUse memory = forecast(*spec.job_with(choice.strategy)).memory;
    if (limits.excess(memory) > 0) continue;  // a runner-up's figure was only an estimate
    entries +=
        fmt::format("\n  {}\n      ({}; predicted {} a {})",
                    fmt::join(assignments_between(given, choice.strategy, spec.settings), " "), arena_sizes(memory),
                    format_seconds(choice.step_seconds), spec.mode == Mode::train ? "step" : "wave");
  }
  if (entries.empty()) return "Besides, " + describe_shortfall(spec, available, problem);
  return fmt::format("Each of these fits, with the same batch and precision. The best on {} comes first:{}",
                     spec.platform.figures.name, entries);
}

}  // namespace

AvailableMemory planned_memory(const RunSpec& spec, std::optional<int64_t> host_bytes) {
  const Platform& platform = spec.platform;
  AvailableMemory available{.ranks = std::min(platform.ranks, platform.figures.machine.ranks_per_host),
                            .planned = true};
  if (host_bytes) available.whole_host = *host_bytes;
  if (platform.figures_are_stated) {
    if (!spec.limits.device) available.gpu = platform.figures.device_limit(platform.ranks);
    available.host_is_assumed = !host_bytes && platform.figures.host_bytes && !spec.limits.host;
    if (available.host_is_assumed) available.whole_host = platform.figures.host_bytes.value_or(0);
  }
  if (available.whole_host > 0) available.host = left_by_system(available.whole_host);
  return available;
}

std::string describe_planned_host(const AvailableMemory& available) {
  if (!available.planned || !available.host) return "";
  std::string host = fmt::format("{} of RAM for {}, of which the system keeps {}", format_bytes(available.whole_host),
                                 counted(available.ranks, "rank"),
                                 format_bytes(available.whole_host - left_by_system(available.whole_host).bytes));
  if (!available.host_is_assumed) return host;
  return fmt::format("The hardware file assumes {}. State your host's with --host-memory.", host);
}

MemoryLimits limits_within(const RunSpec& spec, const AvailableMemory& available) {
  const MemoryLimits left = limits_of(spec, available);
  return {tighter(left.device, spec.limits.device), tighter(tighter(left.host, available.pinned), spec.limits.host),
          left.both, tighter(left.disk, spec.limits.disk)};
}

PlanningProblem planning_problem(const Platform& platform, const Job& job, const SearchSpace& search_space,
                                 const MemoryLimits& limits) {
  return {job, search_space, limits, platform.deployment(job.strategy),
          [&platform, &job](const Strategy& strategy) { return platform.workspace_bytes(job.model, strategy); }};
}

void check_memory(const RunSpec& spec, const Forecast& forecast, AvailableMemory available) {
  const MemoryUse& memory = forecast.memory;
  if (available.host)
    available.host->bytes = std::max<int64_t>(0, available.host->bytes - forecast.plan_bytes * available.ranks);
  const MemoryLimits limits = limits_within(spec, available);
  if (limits.excess(memory) == 0) return;
  throw Shortfall(fmt::format("{}\n{}\n\n{}", what_is_exceeded(spec, memory, available), memory_table(memory),
                              advice(spec, available, limits)));
}

}  // namespace shardwise
