#include "sharding/schedule/plan_builder.h"

#include "runtime/collectives/collectives.h"
#include "runtime/error.h"
#include "sharding/schedule/micro_batches.h"

namespace shardwise {

namespace {

// A ring whose slots hold the slices of every bucket for which uses_disk() is true.
template <class UsesDisk>
DiskStaging::Ring ring_for(const Job& job, int slots, DType widest, const UsesDisk& uses_disk) {
  int64_t longest = 0;
  for (const BucketStorage& storage : job.storage) longest = std::max(longest, uses_disk(storage) ? storage.owned : 0);
  return {longest > 0 ? slots : 0, std::min(longest, slice_length(longest, round_up(job.strategy.slice / 2, 64))),
          widest};
}

// A slice's update takes a slot for each state, one for the gradient and one for the weights. Three slices are under
// way at once: one is read, one is updated, and one is written.
DiskStaging::Ring general_ring(const Job& job) {
  int slots = 2;
  for (const BucketStorage& storage : job.storage) {
    if (storage.gradient.space == Space::disk)
      slots = std::max(slots, 3 * (static_cast<int>(storage.states.size()) + 2));
  }
  return ring_for(job, slots, DType::fp32,
                  [](const BucketStorage& storage) { return farthest_space(storage) == Space::disk; });
}

DiskStaging::Ring weight_ring(const Job& job) {
  return ring_for(job, 3, job.strategy.precision.type,
                  [](const BucketStorage& storage) { return storage.weights.space == Space::disk; });
}

}  // namespace

PlanBuilder::PlanBuilder(const Job& its_job)
    : job(its_job),
      disk(plan, Stream::from_disk, general_ring(job)),
      weight_reads(plan, Stream::input, weight_ring(job)) {
  const auto allocate = [&](Purpose purpose, const StoredArray& array) {
    return plan.persistent_buffer(array.space, purpose, array.type, array.count);
  };
  for (const BucketStorage& storage : job.storage) {
    const int64_t first_of_shard = job.slot() * job.layout.buckets[buckets.size()].shard;
    BucketBuffers& bucket = buckets.emplace_back();
    bucket.first_owned = first_of_shard - first_of_shard % storage.owned;
    bucket.weights = allocate(Purpose::parameters, storage.weights);
    bucket.owned_weights = storage.replicated
                               ? bucket.weights
                               : bucket.weights.slice(bucket.first_owned % bucket.weights.count, storage.owned);
    for (const StoredState& state : storage.states)
      bucket.states.push_back(state.is_weights ? bucket.owned_weights : allocate(Purpose::optimizer, state));
  }
  workspace = plan.persistent_buffer(Space::device, Purpose::workspace, DType::byte, job.workspace_bytes);
  staged_inputs = plan.persistent_buffer(
      Space::host, Purpose::inputs, DType::byte,
      micro_batch_bytes(job.model, job.strategy.micro_batch_tokens(), job.strategy.shares_prefixes));
  host_result = plan.persistent_buffer(Space::host, Purpose::workspace, DType::byte,
                                       int64_t{sizeof(StepResult)} + job.term_bytes());
  if (job.strategy.save_in_background)
    snapshot = plan.persistent_buffer(Space::host, Purpose::checkpoint, DType::byte, job.state_shard_bytes());
}

TensorRuns tensor_runs(const Bucket& bucket, int64_t first, int64_t count) {
  TensorRuns all;
  for (size_t index = 0; index < bucket.entries.size(); ++index) {
    const Bucket::Entry& entry = bucket.entries[index];
    const int64_t end = index + 1 < bucket.entries.size() ? bucket.entries[index + 1].offset : bucket.elements;
    all.push_back({entry.parameter, 0, entry.offset, end - entry.offset});
  }
  return sliced(all, first, count);
}

Region slot_in(const Team& team, const Region& whole) {
  const int64_t count = whole.count / team.size();
  return whole.slice(team.slot * count, count);
}

Region PlanBuilder::own_part(const Region& whole) const { return slot_in(job.teams.all, whole); }

void PlanBuilder::all_gather(std::string name, const Team& team, const Region& whole, const Region& part) {
  if (team.size() == 1) return expect(part == whole, "one rank has nothing to gather");
  plan.add({.name = std::move(name),
            .stream = Stream::comm,
            .reads = {part},
            .writes = {whole},
            .cost = {.network = team.gather.of_size(part.bytes())},
            .call = [=, &team](const Launch& launch) {
              shardwise::all_gather(launch.kernels, launch.communicator, team, launch[whole], launch[part]);
            }});
}

void PlanBuilder::all_gather(const std::string& name, const Region& whole) {
  const Region of_replicas = slot_in(job.teams.group, whole);
  all_gather(name, job.teams.replicas, of_replicas, own_part(whole));
  all_gather(name, job.teams.group, whole, of_replicas);
}

}  // namespace shardwise
