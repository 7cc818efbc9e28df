#include "sharding/schedule/gathers.h"

#include <numeric>

#include "offload/transfer.h"

namespace shardwise {
namespace {

constexpr size_t prefetch_depth = 1;

}  // namespace

Gathers::Gathers(Draft& draft, std::vector<std::vector<int>> needs, bool replicas_stale)
    : draft_(draft),
      needs_(std::move(needs)),
      replicas_stale_(replicas_stale),
      whole_(draft.buckets.size()),
      last_need_(draft.buckets.size()) {}

std::vector<Region> Gathers::next() {
  for (; supplied_ < needs_.size() && supplied_ <= visit_ + prefetch_depth; ++supplied_) supply(supplied_);
  std::vector<Region> regions;
  for (const int bucket : needs_.at(visit_++)) regions.push_back(whole_[bucket]);
  return regions;
}

void Gathers::supply(size_t visit) {
  for (const int bucket : needs_[visit]) {
    // A bucket whose next gather would start as soon as it was dropped stays instead.
    const bool stays = draft_.job.strategy.stage < 3 || visit - last_need_[bucket] <= prefetch_depth + 1;
    if (!whole_[bucket] || !stays) whole_[bucket] = gather(bucket);
    last_need_[bucket] = visit;
  }
}

Region Gathers::gather(int bucket) {
  const Job& job = draft_.job;
  const Bucket& layout = job.layout.buckets[bucket];
  const Region weights = draft_.buckets[bucket].weights;
  if (job.strategy.stage < 3) {
    if (job.strategy.stage > 0 && replicas_stale_) {
      draft_.all_gather("gather " + layout.name, weights, draft_.own_part(weights));
    }
    return weights;
  }
  if (job.ranks == 1 && weights.space == Space::device) return weights;

  const Region whole = draft_.plan.buffer(Space::device, Purpose::parameters, weights.type, layout.elements);
  const Region shard = weights.space == Space::device ? weights : draft_.own_part(whole);
  if (shard != weights) copy(draft_.plan, "fetch weights of " + layout.name, shard, weights);
  draft_.all_gather("gather " + layout.name, whole, shard);
  return whole;
}

Plan refresh_plan(const Job& job) {
  Draft draft(job);
  if (job.strategy.stage < 3) {
    std::vector<int> all(draft.buckets.size());
    std::iota(all.begin(), all.end(), 0);
    Gathers(draft, {all}, /*replicas_stale=*/true).next();
  }
  return std::move(draft.plan);
}

}  // namespace shardwise
