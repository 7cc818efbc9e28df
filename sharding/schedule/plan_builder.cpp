#include "sharding/schedule/plan_builder.h"

#include <algorithm>

#include "offload/batch.h"
#include "runtime/error.h"

namespace shardwise {

PlanBuilder::PlanBuilder(const Job& its_job)
    : job(its_job), optimizer_space(job.strategy.offload_optimizer ? Space::host : Space::device) {
  const Strategy& strategy = job.strategy;
  expect(strategy.stage == 3 || !strategy.offload_parameters, "parameters are offloaded at stage 3 only");
  const Space weight_space = strategy.offload_parameters ? Space::host : Space::device;
  for (const Bucket& bucket : job.layout.buckets) {
    BucketState& state = buckets.emplace_back();
    const int64_t owned = strategy.stage == 0 ? bucket.elements : bucket.shard;
    state.first_owned = strategy.stage == 0 ? 0 : job.rank * bucket.shard;
    state.weights = plan.persistent_buffer(weight_space, Purpose::parameters, strategy.type,
                                           strategy.stage == 3 ? bucket.shard : bucket.elements);
    state.owned.weights = strategy.stage == 3 ? state.weights : state.weights.slice(state.first_owned, owned);
    if (job.mode == Mode::evaluate) continue;

    const auto fp32_share = [&] {
      return plan.persistent_buffer(optimizer_space, Purpose::optimizer, DType::fp32, owned);
    };
    const bool weights_are_master = strategy.type == DType::fp32 && weight_space == optimizer_space;
    state.owned.master = weights_are_master ? state.owned.weights : fp32_share();
    state.owned.first_moment = fp32_share();
    state.owned.second_moment = fp32_share();
    state.owned.decayed = std::clamp<int64_t>(bucket.decayed - state.first_owned, 0, owned);
  }
  workspace = plan.persistent_buffer(Space::device, Purpose::workspace, DType::byte, job.workspace_bytes);
  staged_inputs = plan.persistent_buffer(Space::host, Purpose::inputs, DType::byte,
                                         micro_batch_bytes(job.model, strategy.micro_batch_tokens()));
  host_result = plan.persistent_buffer(Space::host, Purpose::workspace, DType::byte, sizeof(StepResult));
}

Region PlanBuilder::own_part(const Region& whole) const {
  const int64_t count = whole.count / job.ranks;
  return whole.slice(job.rank * count, count);
}

void PlanBuilder::all_gather(std::string name, const Region& whole, const Region& part) {
  if (job.ranks == 1) return expect(part == whole, "one rank has nothing to gather");
  plan.add({.name = std::move(name),
            .stream = Stream::comm,
            .reads = {part},
            .writes = {whole},
            .cost = {.bytes_sent = (job.ranks - 1) * part.bytes()},
            .call = [=](const Launch& launch) { launch.communicator.all_gather(launch[whole], launch[part]); }});
}

}  // namespace shardwise
