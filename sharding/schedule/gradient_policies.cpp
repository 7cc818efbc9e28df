#include "sharding/schedule/gradient_policies.h"

#include <ranges>

namespace shardwise {
namespace {

// ZeRO stages 0 and 1, like DDP with no_sync(): each rank accumulates unsharded gradients, and they are reduced in the
// last wave. Between waves they wait in the optimizer's tier and type.
class ReduceOncePerStep final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  void prefetch(int bucket, int /*unit*/) override { fetch(unsharded[bucket], bucket); }

  void after_wave(int bucket, int unit, bool last_wave) override {
    if (unit != layout_of(bucket).first_unit) return;  // an earlier unit has yet to add to it
    if (last_wave) {
      reduce_in_place(bucket, last_wave);
      release(unsharded[bucket]);
    } else {
      put_away(unsharded[bucket], bucket, job.strategy.master_type);
    }
  }
};

// ZeRO stages 2 and 3, like FSDP: every wave's gradients are reduce-scattered, and only the owner's shard outlives it.
class ReduceEveryWave final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  void after_wave(int bucket, int unit, bool last_wave) override {
    if (unit != layout_of(bucket).first_unit) return;
    // One rank sends nothing, so backward can add straight to the optimizer's gradient.
    if (job.ranks == 1 && stays_as_it_is(bucket) && !last_wave) return;
    if (job.ranks == 1 || !stays_as_it_is(bucket)) {
      reduce_in_place(bucket, last_wave);
    } else {
      const bool accumulate = static_cast<bool>(owned[bucket]);
      if (!accumulate) owned[bucket] = new_shard(bucket);
      reduce_scatter(bucket, owned[bucket], accumulate);
      if (last_wave) add_squares(bucket, owned[bucket]);
    }
    release(unsharded[bucket]);
  }
};

// `reproducible`, at any stage: each micro-batch's gradient is reduced alone, and its owner adds them in the order of
// the step's micro-batches. A tied weight has a sum for each unit that writes it, since waves change the order of
// those. The sums stay in fp32 until the step's last wave.
class ReduceInFixedOrder final : public Gradients {
 public:
  using Gradients::Gradients;

 private:
  void prefetch(int bucket, int unit) override { fetch(sums_[bucket][unit], bucket); }

  void after_micro_batch(int bucket, int unit) override {
    Region& sum = sums_[bucket][unit];
    const bool accumulate = static_cast<bool>(sum);
    if (!accumulate) sum = new_shard(bucket);
    reduce_scatter(bucket, sum, accumulate);
    release(unsharded[bucket]);
  }

  void after_wave(int bucket, int unit, bool last_wave) override {
    Region& sum = sums_[bucket][unit];
    if (!last_wave) put_away(sum, bucket, DType::fp32);
    if (!last_wave || unit != layout_of(bucket).first_unit) return;

    const Bucket& layout = layout_of(bucket);
    for (const Region& term : sums_[bucket] | std::views::values) {
      if (term != sum) add_to(builder.plan, "add tied gradient of " + layout.name, Stream::comm, sum, term);
    }
    Region gathered;
    if (job.strategy.stage == 0 && job.ranks > 1) {
      gathered = builder.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.elements);
      builder.all_gather("gather gradient of " + layout.name, gathered, sum);
    }
    give_to_optimizer(bucket, gathered ? gathered : sum, last_wave);
    release(gathered);
    release(sum);
  }

  std::map<int, std::map<int, Region>> sums_;  // by bucket and unit
};

}  // namespace

std::unique_ptr<Gradients> make_gradients(PlanBuilder& builder, const Squares& squares) {
  const Strategy& strategy = builder.job.strategy;
  if (strategy.reproducible) return std::make_unique<ReduceInFixedOrder>(builder, squares);
  if (builder.job.ranks > 1 && strategy.stage < 2) return std::make_unique<ReduceOncePerStep>(builder, squares);
  return std::make_unique<ReduceEveryWave>(builder, squares);
}

}  // namespace shardwise
