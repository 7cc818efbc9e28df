#include "sharding/schedule/plan_builder.h"

#include "offload/batch.h"
#include "runtime/error.h"

namespace shardwise {

PlanBuilder::PlanBuilder(const Job& its_job) : job(its_job) {
  const auto allocate = [&](Purpose purpose, const StoredArray& array) {
    return plan.persistent_buffer(array.space, purpose, array.type, array.count);
  };
  for (const BucketStorage& storage : job.storage) {
    BucketBuffers& bucket = buckets.emplace_back();
    bucket.first_owned = storage.replicated ? 0 : job.rank * storage.owned;
    bucket.weights = allocate(Purpose::parameters, storage.weights);
    bucket.owned_weights = job.strategy.stage == 3 || storage.replicated ? bucket.weights : own_part(bucket.weights);
    for (const OptimizerState& state : storage.states)
      bucket.states[state.name] = state.is_weights ? bucket.owned_weights : allocate(Purpose::optimizer, state);
  }
  workspace = plan.persistent_buffer(Space::device, Purpose::workspace, DType::byte, job.workspace_bytes);
  staged_inputs = plan.persistent_buffer(Space::host, Purpose::inputs, DType::byte,
                                         micro_batch_bytes(job.model, job.strategy.micro_batch_tokens()));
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
