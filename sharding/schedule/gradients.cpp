#include "sharding/schedule/gradients.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace shardwise {

Gradients::Gradients(PlanBuilder& builder, const Region& squares)
    : builder_(builder),
      job_(builder.job),
      optimizer_(builder.plan, builder.optimizer_space, job_.strategy.slice),
      // One rank sends nothing at any stage: backward adds straight to its sums, unless those are on the host.
      keeps_whole_(job_.ranks == 1 ? !job_.strategy.offload_optimizer : job_.strategy.stage < 2),
      squares_(squares),
      whole_(builder.buckets.size()),
      unwritten_(builder.buckets.size()),
      owned_(builder.buckets.size()),
      by_writer_(builder.buckets.size()) {}

void Gradients::fetch(Region& offloaded, int bucket) {
  if (offloaded.space != Space::host) return;
  offloaded = copy_across(builder_.plan, "fetch gradient of " + job_.layout.buckets[bucket].name, Purpose::gradients,
                          offloaded);
}

void Gradients::fetch_offloaded(int unit) {
  for (const int index : job_.layout.units[unit].buckets) {
    fetch(job_.strategy.reproducible ? by_writer_[index][unit] : whole_[index], index);
  }
}

// Backward runs from `unit` downwards. A tensor whose first writer overwrites it is left uncleared.
void Gradients::begin_whole(int bucket, int unit) {
  const Bucket& layout = job_.layout.buckets[bucket];
  std::set<int64_t> written;
  for (int writer = unit; writer >= layout.first_unit; --writer) {
    const UnitLayout& view = job_.layout.units[writer];
    for (const UnitLayout::Slot& slot : view.slots) {
      if (view.buckets[slot.bucket] == bucket && written.insert(slot.offset).second && slot.overwrites)
        unwritten_[bucket][slot.offset] = slot.elements();
    }
  }

  const Region whole = whole_[bucket] =
      builder_.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.elements);
  std::vector<Region> gaps;
  int64_t first = 0;
  int64_t bytes = 0;
  const auto end_gap = [&](int64_t end) {
    if (end > first) bytes += gaps.emplace_back(whole.slice(first, end - first)).bytes();
  };
  for (const auto& [offset, count] : unwritten_[bucket]) {
    end_gap(offset);
    first = offset + count;
  }
  end_gap(whole.count);
  builder_.plan.add({.name = "clear gradient of " + layout.name,
                     .stream = Stream::compute,
                     .writes = {whole},
                     .cost = {.bytes = bytes},
                     .call = [gaps](const Launch& launch) {
                       for (const Region& gap : gaps) launch.kernels.zero(launch[gap]);
                     }});
}

void Gradients::open(int unit, UnitMemory& memory) {
  fetch_offloaded(unit);
  if (unit > 0) fetch_offloaded(unit - 1);  // during this unit's backward
  const UnitLayout& view = job_.layout.units[unit];
  memory.gradients.clear();
  for (const int bucket : view.buckets) {
    if (!whole_[bucket]) begin_whole(bucket, unit);
    memory.gradients.push_back(whole_[bucket]);
  }
  memory.unwritten.clear();
  for (const UnitLayout::Slot& slot : view.slots)
    memory.unwritten.push_back(unwritten_[view.buckets[slot.bucket]].erase(slot.offset) > 0);
}

void Gradients::after_pass(int unit) {
  keep_in_flight();
  if (!job_.strategy.reproducible) return;
  for (const int index : job_.layout.units[unit].buckets | std::views::reverse) {
    const Bucket& bucket = job_.layout.buckets[index];
    Region& sum = by_writer_[index][unit];
    const bool accumulate = static_cast<bool>(sum);
    if (!sum) sum = builder_.plan.buffer(Space::device, Purpose::gradients, DType::fp32, bucket.shard);
    reduce_scatter(bucket, sum, whole_[index], accumulate);
    in_flight_.push_back(std::exchange(whole_[index], {}));
  }
}

void Gradients::close(int unit, bool last_wave) {
  const bool in_order = job_.strategy.reproducible;
  for (const int index : job_.layout.units[unit].buckets | std::views::reverse) {
    const Bucket& bucket = job_.layout.buckets[index];
    const bool last_writer = bucket.first_unit == unit;
    Region& sum = in_order ? by_writer_[index][unit] : whole_[index];
    if (last_writer && (last_wave || !(keeps_whole_ || in_order))) {
      in_order ? finish_in_order(index) : reduce(index);
      if (last_wave) add_squares(index);
      in_flight_.push_back(std::exchange(sum, {}));
    } else if (job_.strategy.offload_optimizer && !last_wave && (last_writer || in_order)) {
      in_flight_.push_back(sum);
      sum = copy_across(builder_.plan, "offload gradient of " + bucket.name, Purpose::gradients, sum);
    }
  }
  if (unit == 0) in_flight_.insert(in_flight_.end(), {std::exchange(outgoing_, {}), std::exchange(incoming_, {})});
}

void Gradients::keep_in_flight() {
  for (const Region& region : in_flight_) builder_.plan.keep(region);
  in_flight_.clear();
}

void Gradients::reduce(int bucket) {
  const Bucket& layout = job_.layout.buckets[bucket];
  const Region whole = whole_[bucket];
  Region& owned = owned_[bucket];
  if (!keeps_whole_ && !job_.strategy.offload_optimizer) {
    const bool accumulate = static_cast<bool>(owned);
    if (!owned) owned = builder_.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.shard);
    return reduce_scatter(layout, owned, whole, accumulate);
  }

  // The sum takes the place of this rank's own term.
  Region sum = builder_.own_part(whole);
  if (job_.ranks > 1) reduce_scatter(layout, sum, whole, /*accumulate=*/false);
  if (job_.strategy.stage == 0) {
    builder_.all_gather("gather gradient of " + layout.name, whole, sum);
    sum = whole;
  }
  if (job_.strategy.offload_optimizer) return optimizer_.accumulate_on_host(layout.name, owned, sum);
  owned = sum;
}

void Gradients::finish_in_order(int bucket) {
  Plan& plan = builder_.plan;
  const Bucket& layout = job_.layout.buckets[bucket];
  Region sum = by_writer_[bucket].at(layout.first_unit);
  for (const Region& term : by_writer_[bucket] | std::views::values) {
    if (term != sum) add_to(plan, "add tied gradient of " + layout.name, Stream::comm, sum, term);
  }
  if (job_.strategy.stage == 0 && job_.ranks > 1) {
    const Region part =
        std::exchange(sum, plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.elements));
    builder_.all_gather("gather gradient of " + layout.name, sum, part);
    in_flight_.push_back(sum);
  }
  if (job_.strategy.offload_optimizer) return optimizer_.accumulate_on_host(layout.name, owned_[bucket], sum);
  owned_[bucket] = sum;
}

// A reduce-scatter as an all-to-all and a local sum. Each term is rounded once, the owner's too, and all are
// added in fp32 and in rank order: a ring would round at every hop, in an order of its own.
void Gradients::reduce_scatter(const Bucket& bucket, const Region& sum, const Region& whole, bool accumulate) {
  Plan& plan = builder_.plan;
  const DType type = job_.strategy.communication_type;
  const int64_t ranks = job_.ranks;
  if (!incoming_) {
    outgoing_ = plan.buffer(Space::device, Purpose::workspace, type, 0);
    incoming_ = plan.buffer(Space::device, Purpose::workspace, type, 0);
  }
  // A very large bucket goes in pieces, to bound the scratch; but on many ranks each message stays long.
  const int64_t piece = round_up(std::max(4 * job_.strategy.slice / ranks, job_.strategy.slice / 4), 64);
  for_slices(bucket.shard, piece, [&](int64_t first, int64_t count) {
    const Region outgoing = type == DType::fp32 ? Region{} : plan.reuse(outgoing_, type, ranks * count);
    const Region incoming = plan.reuse(incoming_, type, ranks * count);
    const Region target = sum.slice(first, count);
    plan.add({.name = "reduce " + bucket.name,
              .stream = Stream::comm,
              .reads = {whole, accumulate ? target : Region{}},
              .writes = {target, outgoing, incoming},
              .cost = {.bytes = ranks * target.bytes(), .bytes_sent = (ranks - 1) * count * size_of(type)},
              .call = [=](const Launch& launch) {
                Tensor terms = launch[whole].reshaped(ranks, whole.count / ranks).column_range(first, count);
                if (outgoing) {
                  const Tensor rounded = launch[outgoing].reshaped(ranks, count);
                  launch.kernels.convert(rounded, terms);
                  terms = rounded;
                }
                const Tensor parts = launch[incoming].reshaped(ranks, count);
                const int rank = launch.communicator.rank();
                if (ranks > 1) launch.communicator.all_to_all(parts, terms);
                launch.kernels.sum_parts(launch[target], parts, terms.row_range(rank, 1), rank, accumulate);
              }});
  });
}

void Gradients::add_squares(int bucket) {
  // At stage 0 every rank holds the whole gradient, and still counts only its shard.
  const Region shard = job_.strategy.stage == 0 ? builder_.own_part(owned_[bucket]) : owned_[bucket];
  if (shard.space == Space::host && !host_squares_) {
    host_squares_ =
        zeroed_buffer(builder_.plan, "clear norm", Space::host, Purpose::workspace, DType::byte, sizeof(ExactSum));
  }
  const Region total = shard.space == Space::host ? host_squares_ : squares_;
  builder_.plan.add({.name = "norm of " + job_.layout.buckets[bucket].name,
                     // On the stream that finished the sum, so that backward does not wait for it.
                     .stream = shard.space == Space::device && job_.ranks > 1 ? Stream::comm : home_stream(shard.space),
                     .reads = {shard, total},
                     .writes = {total},
                     .cost = {.bytes = shard.bytes()},
                     .call = [=](const Launch& launch) {
                       launch.kernels.add_squares(launch[total].row<ExactSum>(), launch[shard]);
                     }});
}

void Gradients::complete_squares() {
  if (host_squares_) copy(builder_.plan, "fetch norm", squares_, host_squares_);
}

void Gradients::update(const Region& device_result) {
  const Region result = builder_.optimizer_space == Space::host ? builder_.host_result : device_result;
  for (size_t bucket = 0; bucket < owned_.size(); ++bucket) {
    optimizer_.update(job_.layout.buckets[bucket].name, builder_.buckets[bucket].owned, owned_[bucket], result);
  }
}

}  // namespace shardwise
