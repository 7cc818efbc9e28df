#include "launch/run/run.h"

#include "launch/output/progress.h"
#include "launch/run/identity.h"
#include "launch/run/kernel_checks.h"
#include "launch/spec/auto_strategy.h"
#include "sharding/warm_up.h"

namespace shardwise {
namespace {

std::unique_ptr<const StatedRun> read_on_all_ranks(const Request& request, const CoreShare& cores,
                                                   Communicator& communicator, Console& console) {
  const Settings settings =
      compute_together(communicator, [&] { return Settings(request.files, request.assignments); });
  const Hardware hardware = claim_hardware(settings, installed_cuda(), communicator);
  if (!hardware.warning.empty()) console.warning(hardware.warning);
  const RankInfo info{communicator.rank(),
                      communicator.ranks(),
                      cores.threads,
                      cores.host_cores,
                      static_cast<int>(communicator.local_ranks().size()),
                      communicator.hosts()};
  Progress progress(console);
  std::unique_ptr<const StatedRun> stated;
  // Rank 0 goes first, so that it is the one that downloads and tokenises, and shows how far it is.
  for (const bool first : {true, false}) {
    fail_together(communicator, [&] {
      if (first != (info.rank == 0)) return;
      stated = read_run(request, settings, hardware, info, std::bind_front(&Progress::tokenizing, &progress));
      progress.finish();
    });
  }
  return stated;
}

// A folder that is missing is refused only once it is needed.
std::optional<int64_t> free_disk(const StatedRun& stated) {
  if (!stated.nvme_path) return std::nullopt;
  std::error_code error;
  const auto bytes = static_cast<int64_t>(space(*stated.nvme_path, error).available);
  return error ? std::nullopt : std::optional(bytes);
}

// NCCL takes memory for the routes that a strategy uses. Where the planner has counted on that memory, it chooses
// again.
SettledJob settle_with_routes(const StatedRun& stated, const BackEnd& back_end, AvailableMemory& available,
                              Communicator& communicator) {
  for (;;) {
    SettledJob settled = settle_strategy(stated, available, communicator);
    if (!available.gpu || communicator.ranks() == 1) return settled;
    warm_up_collectives(*settled.job, back_end.device(), back_end.communicator());
    const int64_t before = available.gpu.value_or(0);
    fail_together(communicator, [&] { available.gpu = back_end.free_gpu_bytes(); });
    if (!stated.search_space) return settled;
    const bool overflows =
        available.gpu < before && limits_within(stated, available).excess(forecast(*settled.job).memory) > 0;
    if (all_reduce_max(communicator, overflows ? 1 : 0) == 0) return settled;
  }
}

std::unique_ptr<DiskFile> open_disk(const StatedRun& stated, int64_t bytes) {
  if (bytes == 0) return nullptr;
  const Path folder = stated.nvme_path.value_or("");
  if (std::error_code ignored; !is_directory(folder, ignored))
    refuse("nvme_path {} is no folder on this host. Make it, or name another.", folder.string());
  return std::make_unique<DiskFile>(folder, bytes);
}

void check_data(const StatedRun& stated) {
  const Data& data = stated.data;
  const Platform& platform = stated.platform;
  if (data.train) data.train->check(*training_order(stated, stated.training), platform.rank, platform.ranks);
  if (data.eval) data.eval->check(*data.eval, platform.rank, platform.ranks);
}

}  // namespace

PreparedRun prepare_run(const Request& request, Communicator& communicator, Console& console) {
  const CoreShare cores = share_cores(communicator);
  std::unique_ptr<const StatedRun> stated = read_on_all_ranks(request, cores, communicator, console);
  const Platform& platform = stated->platform;
  communicator.set_timeout(platform.stall_timeout);
  check_same_on_all_ranks(*stated, communicator);

  auto back_end = std::make_unique<BackEnd>(platform.hardware, platform.threads, communicator, platform.stall_timeout);
  // This comes first, so that cuBLASLt has taken its own memory before the rest is counted.
  if (platform.hardware.gpu) compare_with_cpu(*back_end, *stated, communicator, console);
  AvailableMemory available = compute_together(communicator, [&] {
    return AvailableMemory{free_memory(), std::ssize(communicator.local_ranks()), back_end->free_gpu_bytes(),
                           free_disk(*stated)};
  });
  SettledJob settled = settle_with_routes(*stated, *back_end, available, communicator);
  Programs programs;
  fail_together(communicator, [&] {
    programs = compile(*settled.job);
    check_memory(settled, programs.forecast(), available);
  });
  if (platform.hardware.gpu)
    compare_at_real_shapes(*back_end, *settled.job, programs.forecast(), communicator, console);
  std::unique_ptr<DiskFile> disk = compute_together(
      communicator, [&] { return open_disk(*stated, programs.forecast().memory[Space::disk].arena_bytes); });
  fail_together(communicator, [&] { check_data(*stated); });
  return {cores,          std::move(stated), std::move(back_end), available, std::move(settled), std::move(programs),
          std::move(disk)};
}

std::unique_ptr<const Samples> training_order(const StatedRun& stated, const TrainingSpec& training) {
  const uint64_t seed = stated.settings.data.seed.value_or(*stated.settings.seed);
  return stated.data.train->in_order(training.samples.value_or(0),
                                     stated.data.shuffle ? std::optional(seed) : std::nullopt);
}

}  // namespace shardwise
