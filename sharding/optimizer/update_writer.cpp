#include "sharding/optimizer/update_writer.h"

#include "runtime/plan/step_arguments.h"

namespace shardwise {
namespace {

OptimizerShare slice_of_share(const OptimizerShare& share, int64_t first, int64_t count) {
  return {share.master.slice(first, count),     share.exp_avg.slice(first, count),
          share.exp_avg_sq.slice(first, count), share.gradient.slice(first, count),
          share.weights.slice(first, count),    std::clamp<int64_t>(share.decayed - first, 0, count),
          sliced(share.runs, first, count)};
}

// Where AdamW runs.
Space update_space(const OptimizerShare& share) { return std::min(share.gradient.space, Space::host); }

void launch_adamw(const Launch& launch, const OptimizerShare& share, const RoundingNoise& noise, const Region& result) {
  launch.kernels.adamw({launch[share.master], launch[share.exp_avg], launch[share.exp_avg_sq], launch[share.gradient],
                        share.weights == share.master ? Tensor{} : launch[share.weights], share.decayed, noise},
                       launch.arguments<StepArguments>().adam, launch[result].row<StepResult>());
}

}  // namespace

OptimizerOps::OptimizerOps(Plan& plan, DiskStaging& disk, int64_t slice, const Region& device_result,
                           const Region& host_result)
    : plan_(plan),
      disk_(disk),
      slice_(slice),
      device_result_(device_result),
      host_result_(host_result),
      leaving_device_(plan, Space::device, Purpose::workspace),
      leaving_host_(plan, Space::host, Purpose::workspace) {}

// One launch serves state in fp32. Stochastic rounding takes one for each tensor, whose noise it needs.
void OptimizerOps::adamw(const std::string& name, const OptimizerShare& share) {
  const Region result = share.master.space == Space::device ? device_result_ : host_result_;
  const Region weights = share.weights == share.master ? Region{} : share.weights;
  plan_.add({.name = "update " + name,
             .stream = home_stream(share.master.space),
             .reads = {share.master, share.exp_avg, share.exp_avg_sq, share.gradient, result},
             .writes = {share.master, share.exp_avg, share.exp_avg_sq, weights},
             .cost = {.bytes = 3 * share.master.bytes() + 4 * share.exp_avg.bytes() + weights.bytes()},
             .call = [=](const Launch& launch) {
               if (share.master.type == DType::fp32) return launch_adamw(launch, share, {}, result);
               const uint64_t key = child_key(launch.arguments<StepArguments>().rounding_key, 0);
               for (const TensorRun& run : share.runs)
                 launch_adamw(launch, slice_of_share(share, run.offset, run.count), run.noise(key), result);
             }});
}

void OptimizerOps::update(const std::string& name, const OptimizerShare& share) {
  const bool uses_disk = share.gradient.space == Space::disk || share.weights.space == Space::disk;
  if (!uses_disk && share.weights.space == share.master.space) return adamw(name, share);
  for_slices(share.master.count, uses_disk ? disk_.slice() : slice_,
             [&](int64_t first, int64_t count) { update_slice(name, slice_of_share(share, first, count)); });
}

void OptimizerOps::update_slice(const std::string& name, OptimizerShare part) {
  const Space space = update_space(part);
  const Region weights = part.weights;
  const bool weights_are_master = weights == part.master;
  std::vector<DiskPair> reads;
  std::vector<DiskPair> writes;
  for (Region* array : {&part.master, &part.exp_avg, &part.exp_avg_sq, &part.gradient}) {
    if (array->space != Space::disk) continue;
    reads.push_back({*array, disk_.next(array->type, array->count)});
    *array = reads.back().on_host;
    if (array != &part.gradient) writes.push_back(reads.back());
  }
  const bool weights_leave = !weights_are_master && weights.space != space;
  if (weights_are_master) {
    part.weights = part.master;
  } else if (weights_leave && space == Space::host && (!reads.empty() || weights.space == Space::disk)) {
    part.weights = disk_.next(weights.type, weights.count);
  } else if (weights_leave) {
    part.weights = (space == Space::host ? leaving_host_ : leaving_device_).next(weights.type, weights.count);
  }

  disk_.read("read state of " + name, reads);
  adamw(name, part);
  if (weights_leave) disk_.copy("return weights of " + name, weights, part.weights);
  disk_.write("write state of " + name, writes);
}

}  // namespace shardwise
