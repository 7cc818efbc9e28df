#include "sharding/schedule/gathers.h"

#include <utility>

namespace shardwise {
namespace {

constexpr size_t prefetch_depth = 1;

// Whether other ranks update some of the weights that this rank holds.
bool goes_stale(const Job& job, int bucket) {
  const BucketStorage& storage = job.storage[bucket];
  return !storage.replicated && storage.owned < storage.weights.count;
}

// At stage 3 with groups: brings the rank's weights up to date in `on_device`, from the shards of their replicas.
void gather_from_replicas(PlanBuilder& builder, int bucket, const Region& on_device) {
  const Team& replicas = builder.job.teams.replicas;
  const std::string& name = builder.job.layout.buckets[bucket].name;
  const Region updated = builder.buckets[bucket].owned_weights;
  const Region own = slot_in(replicas, on_device);
  if (own != updated) builder.weight_reads.copy("fetch weights of " + name, own, updated);
  builder.all_gather("refresh " + name, replicas, on_device, own);
}

void write_back(PlanBuilder& builder, int bucket, const Region& on_device) {
  const Region weights = builder.buckets[bucket].weights;
  if (weights != on_device)
    builder.disk.copy("offload weights of " + builder.job.layout.buckets[bucket].name, weights, on_device);
}

}  // namespace

Gathers::Gathers(PlanBuilder& builder, std::vector<std::vector<int>> needs, bool replicas_stale)
    : builder_(builder),
      needs_(std::move(needs)),
      replicas_stale_(replicas_stale),
      whole_(builder.buckets.size()),
      last_need_(builder.buckets.size()) {}

std::vector<Region> Gathers::next() {
  for (; prefetched_ < needs_.size() && prefetched_ <= visit_ + prefetch_depth; ++prefetched_) prefetch(prefetched_);
  std::vector<Region> regions;
  const std::map<int, Region> before = std::exchange(dequantized_, {});
  for (const int bucket : needs_.at(visit_++)) {
    if (const Bucket& layout = builder_.job.layout.buckets[bucket]; !layout.quantized || layout.stays_packed) {
      regions.push_back(whole_[bucket]);
      continue;
    }
    regions.push_back(dequantized_[bucket] = before.contains(bucket) ? before.at(bucket) : dequantize(bucket));
  }
  return regions;
}

std::vector<Region> Gathers::carried() const {
  std::vector<Region> regions = whole_;
  for (const auto& [bucket, weights] : dequantized_) regions.push_back(weights);
  return regions;
}

// Dequantising is not prefetched. It runs on the compute stream anyway, and a second unit's weights would take memory.
Region Gathers::dequantize(int bucket) {
  const Bucket& layout = builder_.job.layout.buckets[bucket];
  const Region blocks = whole_[bucket];
  const Region weights =
      builder_.plan.buffer(Space::device, Purpose::parameters, builder_.job.strategy.precision.type, layout.elements);
  builder_.plan.add(
      {.name = "dequantize " + layout.name,
       .stream = Stream::compute,
       .reads = {blocks},
       .writes = {weights},
       .cost = {.bytes = blocks.bytes() + weights.bytes()},
       .call = [=](const Launch& launch) { launch.kernels.dequantize(launch[weights], launch[blocks]); }});
  return weights;
}

void Gathers::prefetch(size_t visit) {
  for (const int bucket : needs_[visit]) {
    // Keep a bucket on the device if it would be gathered again as soon as it was freed.
    const bool stays = builder_.job.strategy.stage < 3 || visit - last_need_[bucket] <= prefetch_depth + 1;
    if (!whole_[bucket] || !stays) whole_[bucket] = gather(bucket);
    last_need_[bucket] = visit;
  }
}

Region Gathers::gather(int bucket) {
  const Job& job = builder_.job;
  const Team& group = job.teams.group;
  const std::string& name = job.layout.buckets[bucket].name;
  const Region weights = builder_.buckets[bucket].weights;
  const bool is_stale = replicas_stale_ && !whole_[bucket] && goes_stale(job, bucket);
  if (job.strategy.stage < 3) {
    if (is_stale) builder_.all_gather("gather " + name, weights);
    return weights;
  }

  const bool is_resident = weights.space == Space::device;
  const Region whole =
      group.size() == 1 && is_resident
          ? weights
          : builder_.plan.buffer(Space::device, Purpose::parameters, weights.type, group.size() * weights.count);
  const Region shard = is_resident ? weights : slot_in(group, whole);
  if (is_stale) {
    gather_from_replicas(builder_, bucket, shard);
  } else if (!is_resident) {
    builder_.weight_reads.copy("fetch weights of " + name, shard, weights);
  }
  builder_.all_gather("gather " + name, group, whole, shard);
  if (is_stale) write_back(builder_, bucket, shard);
  return whole;
}

Plan refresh_plan(const Job& job) {
  PlanBuilder builder(job);
  for (int bucket = 0; bucket < std::ssize(job.storage); ++bucket) {
    if (!goes_stale(job, bucket)) continue;
    const Region weights = builder.buckets[bucket].weights;
    if (job.strategy.stage < 3) {
      builder.all_gather("gather " + job.layout.buckets[bucket].name, weights);
      continue;
    }
    const Region on_device = weights.space == Space::device
                                 ? weights
                                 : builder.plan.buffer(Space::device, Purpose::parameters, weights.type, weights.count);
    gather_from_replicas(builder, bucket, on_device);
    write_back(builder, bucket, on_device);
  }
  return std::move(builder.plan);
}

}  // namespace shardwise
