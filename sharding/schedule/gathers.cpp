#include "sharding/schedule/gathers.h"

#include <utility>

namespace shardwise {
namespace {

constexpr size_t prefetch_depth = 1;

}  // namespace

Gathers::Gathers(PlanBuilder& builder, std::vector<std::vector<int>> needs, bool replicas_stale)
    : builder_(builder),
      needs_(std::move(needs)),
      replicas_stale_(replicas_stale),
      whole_(builder.buckets.size()),
      last_need_(builder.buckets.size()) {}

std::vector<Region> Gathers::next() {
  for (; supplied_ < needs_.size() && supplied_ <= visit_ + prefetch_depth; ++supplied_) supply(supplied_);
  std::vector<Region> regions;
  const std::map<int, Region> before = std::exchange(dequantized_, {});
  for (const int bucket : needs_.at(visit_++)) {
    if (!builder_.job.layout.buckets[bucket].quantized) {
      regions.push_back(whole_[bucket]);
      continue;
    }
    regions.push_back(dequantized_[bucket] = before.contains(bucket) ? before.at(bucket) : dequantize(bucket));
  }
  return regions;
}

// This is not done ahead. It would run on the same stream anyway, and a second unit's weights would take memory.
Region Gathers::dequantize(int bucket) {
  const Bucket& layout = builder_.job.layout.buckets[bucket];
  const Region blocks = whole_[bucket];
  const Region weights =
      builder_.plan.buffer(Space::device, Purpose::parameters, builder_.job.strategy.type, layout.elements);
  builder_.plan.add(
      {.name = "dequantize " + layout.name,
       .stream = Stream::compute,
       .reads = {blocks},
       .writes = {weights},
       .cost = {.bytes = blocks.bytes() + weights.bytes()},
       .call = [=](const Launch& launch) { launch.kernels.dequantize(launch[weights], launch[blocks]); }});
  return weights;
}

void Gathers::supply(size_t visit) {
  for (const int bucket : needs_[visit]) {
    // A bucket whose next gather would start as soon as it was dropped stays instead.
    const bool stays = builder_.job.strategy.stage < 3 || visit - last_need_[bucket] <= prefetch_depth + 1;
    if (!whole_[bucket] || !stays) whole_[bucket] = gather(bucket);
    last_need_[bucket] = visit;
  }
}

Region Gathers::gather(int bucket) {
  const Job& job = builder_.job;
  const Bucket& layout = job.layout.buckets[bucket];
  const Region weights = builder_.buckets[bucket].weights;
  if (job.strategy.stage < 3) {
    if (!job.storage[bucket].replicated && replicas_stale_) {
      builder_.all_gather("gather " + layout.name, weights, builder_.own_part(weights));
    }
    return weights;
  }
  if (job.ranks == 1 && weights.space == Space::device) return weights;

  const Region whole =
      builder_.plan.buffer(Space::device, Purpose::parameters, weights.type, job.ranks * weights.count);
  const Region shard = weights.space == Space::device ? weights : builder_.own_part(whole);
  if (shard != weights) builder_.weight_reads.copy("fetch weights of " + layout.name, shard, weights);
  builder_.all_gather("gather " + layout.name, whole, shard);
  return whole;
}

Plan refresh_plan(const Job& job) {
  PlanBuilder builder(job);
  if (job.strategy.stage < 3) {
    std::vector<int> all;
    for (int bucket = 0; bucket < std::ssize(job.storage); ++bucket) {
      if (!job.storage[bucket].replicated) all.push_back(bucket);
    }
    Gathers(builder, {all}, /*replicas_stale=*/true).next();
  }
  return std::move(builder.plan);
}

}  // namespace shardwise
