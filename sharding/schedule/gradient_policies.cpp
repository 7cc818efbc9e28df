#include "sharding/schedule/gradient_policies.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace shardwise {
namespace {

// Gradients cross between groups once, in the last wave. With groups of one that is ZeRO's stages 0 and 1, or DDP with
// no_sync(): each rank accumulates unsharded gradients. Larger groups reduce every wave's among themselves, as FSDP's
// hybrid sharding does. Between waves the sums are stored where the optimizer's state is, in its type.
class ReduceOncePerStep final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  bool is_alone() const { return job.teams.group.size() == 1; }
  Region& sum_of_group(int bucket) { return is_alone() ? unsharded[bucket] : sums_[bucket]; }

  void prefetch(int bucket, int /*unit*/) override { fetch(sum_of_group(bucket), bucket); }

  void after_wave(int bucket, int unit, bool last_wave) override {
    if (unit != layout_of(bucket).first_unit) return;  // An earlier unit has yet to add to this bucket.
    Region& sum = sum_of_group(bucket);
    if (!is_alone()) {
      add_reduced(bucket, job.teams.group, sum);
      release(unsharded[bucket]);
    }
    if (last_wave) {
      reduce_in_place(bucket, job.teams.replicas, sum, last_wave);
      release(sum);
    } else {
      offload_sum(sum, bucket, job.strategy.precision.master_type, is_alone() ? Stream::compute : Stream::comm);
    }
  }

  std::vector<Region> running_sums() const override { return sums_; }

  std::vector<Region> sums_ = std::vector<Region>(job.layout.buckets.size());  // by bucket
};

// Stages 2 and 3 in one group, like FSDP: every wave's gradients are reduce-scattered, and a rank keeps only
// its own shard.
class ReduceEveryWave final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  void after_wave(int bucket, int unit, bool last_wave) override {
    if (unit != layout_of(bucket).first_unit) return;
    // One rank sends nothing, so backward can add straight to the optimizer's gradient.
    if (job.ranks == 1 && is_fp32_on_device(bucket) && !last_wave) return;
    if (job.ranks == 1 || !is_fp32_on_device(bucket)) {
      reduce_in_place(bucket, job.teams.group, unsharded[bucket], last_wave);
    } else {
      add_reduced(bucket, job.teams.group, owned[bucket]);
      if (last_wave) add_squares(bucket, owned[bucket]);
    }
    release(unsharded[bucket]);
  }
};

// `reproducible`, at any stage and on any hosts: each micro-batch's gradient is reduced alone, and its owner adds them
// in the order of the step's micro-batches. A tied weight has a sum for each unit that writes it, since waves change
// the order in which the units run. The sums stay in fp32 until the step's last wave.
class ReduceInFixedOrder final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  void prefetch(int bucket, int unit) override { fetch(sums_[bucket][unit], bucket); }

  void after_micro_batch(int bucket, int unit) override {
    add_reduced(bucket, job.teams.all, sums_[bucket][unit]);
    release(unsharded[bucket]);
  }

  void after_wave(int bucket, int unit, bool last_wave) override {
    Region& sum = sums_[bucket][unit];
    if (!last_wave) offload_sum(sum, bucket, DType::fp32, Stream::comm);
    if (!last_wave || unit != layout_of(bucket).first_unit) return;

    const Bucket& layout = layout_of(bucket);
    for (const Region& term : sums_[bucket] | std::views::values) {
      if (term != sum) add_to(builder.plan, "add tied gradient of " + layout.name, Stream::comm, sum, term);
    }
    Region gathered;
    if (job.storage[bucket].replicated && job.ranks > 1) {
      gathered = builder.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.elements);
      builder.all_gather("gather gradient of " + layout.name, job.teams.replicas, gathered, sum);
    }
    give_to_optimizer(bucket, gathered ? gathered : sum, last_wave);
    release(gathered);
    release(sum);
  }

  std::vector<Region> running_sums() const override {
    std::vector<Region> regions;
    for (const auto& [bucket, by_unit] : sums_)
      std::ranges::copy(by_unit | std::views::values, std::back_inserter(regions));
    return regions;
  }

  std::map<int, std::map<int, Region>> sums_;  // by bucket and unit
};

}  // namespace

std::unique_ptr<Gradients> make_gradients(PlanBuilder& builder, const Squares& squares) {
  const Strategy& strategy = builder.job.strategy;
  if (strategy.reproducible) return std::make_unique<ReduceInFixedOrder>(builder, squares);
  if (builder.job.teams.replicas.size() > 1) return std::make_unique<ReduceOncePerStep>(builder, squares);
  return std::make_unique<ReduceEveryWave>(builder, squares);
}

}  // namespace shardwise
