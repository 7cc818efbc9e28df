#include "sharding/schedule/gradients.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "runtime/collectives/collectives.h"
#include "sharding/optimizer/matrix_updates.h"

namespace shardwise {

Gradients::Gradients(PlanBuilder& its_builder, const Squares& squares)
    : builder(its_builder),
      job(its_builder.job),
      unsharded(job.layout.buckets.size()),
      owned(job.layout.buckets.size()),
      store_(builder.plan, builder.disk, job.strategy.slice),
      stores_(job.layout.buckets.size()),
      squares_(squares),
      unwritten_(job.layout.buckets.size()) {}

// Backward runs from `unit` downwards. A tensor whose first writer overwrites it is left uncleared.
void Gradients::begin_unsharded(int bucket, int unit) {
  const Bucket& layout = job.layout.buckets[bucket];
  std::set<int64_t> written;
  for (int writer = unit; writer >= layout.first_unit; --writer) {
    const UnitLayout& view = job.layout.units[writer];
    for (const UnitLayout::Slot& slot : view.slots) {
      if (view.buckets[slot.bucket] == bucket && written.insert(slot.offset).second && slot.overwrites)
        unwritten_[bucket][slot.offset] = slot.elements();
    }
  }

  const Region whole = unsharded[bucket] =
      builder.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout.elements);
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
  builder.plan.add({.name = "clear gradient of " + layout.name,
                    .stream = Stream::compute,
                    .writes = {whole},
                    .cost = {.bytes = bytes},
                    .call = [gaps](const Launch& launch) {
                      for (const Region& gap : gaps) launch.kernels.zero(launch[gap]);
                    }});
}

void Gradients::open(int unit, UnitMemory& memory) {
  // The next unit's sums come back from their tier during this unit's backward pass.
  for (int coming = unit; coming >= std::max(0, unit - 1); --coming) {
    for (const int bucket : job.layout.units[coming].trained_buckets) prefetch(bucket, coming);
  }
  const UnitLayout& view = job.layout.units[unit];
  memory.gradients.clear();
  for (const int bucket : view.buckets) {
    if (!unsharded[bucket] && job.storage[bucket].trained) begin_unsharded(bucket, unit);
    memory.gradients.push_back(unsharded[bucket]);
  }
  memory.unwritten.clear();
  for (const UnitLayout::Slot& slot : view.slots)
    memory.unwritten.push_back(unwritten_[view.buckets[slot.bucket]].erase(slot.offset) > 0);
}

void Gradients::after_pass(int unit) {
  keep_in_flight();
  for (const int bucket : job.layout.units[unit].trained_buckets | std::views::reverse) after_micro_batch(bucket, unit);
}

void Gradients::close(int unit, bool last_wave) {
  for (const int bucket : job.layout.units[unit].trained_buckets | std::views::reverse)
    after_wave(bucket, unit, last_wave);
  if (unit > job.layout.first_trained_unit) return;
  release(outgoing_);
  release(incoming_);
  release(partial_);
}

void Gradients::keep_in_flight() {
  for (const Region& region : std::exchange(in_flight_, {})) builder.plan.keep(region);
}

std::vector<Region> Gradients::carried() const {
  std::vector<Region> regions = running_sums();
  for (const std::vector<Region>* more : {&unsharded, &owned, &in_flight_})
    regions.insert(regions.end(), more->begin(), more->end());
  return regions;
}

void Gradients::release(Region& region) { in_flight_.push_back(std::exchange(region, {})); }

bool Gradients::is_fp32_on_device(int bucket) const {
  const StoredArray& gradient = job.storage[bucket].gradient;
  return gradient.space == Space::device && gradient.type == DType::fp32;
}

// These sums differ between ranks, so each rank rounds with its own random numbers.
void Gradients::offload_sum(Region& sum, int bucket, DType type, Stream made_on) {
  const Bucket& layout = layout_of(bucket);
  const Counter draw{++stores_[bucket] * job.ranks + job.rank, waves_per_lap * job.ranks};
  const Region stored = store_.store({layout.name, sum, made_on, tensor_runs(layout, 0, sum.count), draw},
                                     job.storage[bucket].gradient.space, type);
  if (stored.space != Space::device) in_flight_.push_back(sum);
  sum = stored;
}

void Gradients::fetch(Region& sum, int bucket) {
  if (sum) sum = store_.fetch(layout_of(bucket).name, sum);
}

void Gradients::add_reduced(int bucket, const Team& team, Region& sum) {
  const bool accumulate = static_cast<bool>(sum);
  if (!accumulate)
    sum = builder.plan.buffer(Space::device, Purpose::gradients, DType::fp32, layout_of(bucket).elements / team.size());
  reduce_scatter(bucket, team, sum, unsharded[bucket], accumulate);
}

void Gradients::reduce_in_place(int bucket, const Team& team, const Region& whole, bool last_wave) {
  const Region sum = slot_in(team, whole);
  if (team.size() > 1) reduce_scatter(bucket, team, sum, whole, /*accumulate=*/false);
  if (!job.storage[bucket].replicated) return give_to_optimizer(bucket, sum, last_wave);
  // Stage 0 needs an all-reduce, which is a reduce-scatter and an all-gather.
  builder.all_gather("gather gradient of " + layout_of(bucket).name, team, whole, sum);
  give_to_optimizer(bucket, whole, last_wave);
}

// The step's last rounding is always draw 0, so that waves do not change a reproducible run.
void Gradients::give_to_optimizer(int bucket, const Region& sum, bool last_wave) {
  const ArrivingGradient gradient{layout_of(bucket).name, sum, sum_stream(),
                                  tensor_runs(layout_of(bucket), builder.buckets[bucket].first_owned, sum.count),
                                  last_wave ? Counter{} : Counter{++stores_[bucket], waves_per_lap}};
  const auto on_sum = [&](const Region& part) {
    if (last_wave) add_squares(bucket, part);
  };
  if (owned[bucket]) return store_.add(owned[bucket], gradient, on_sum);
  on_sum(sum);
  owned[bucket] = store_.store(gradient, job.storage[bucket].gradient.space, job.storage[bucket].gradient.type);
}

void Gradients::reduce_scatter(int bucket, const Team& team, const Region& sum, const Region& whole, bool accumulate) {
  Plan& plan = builder.plan;
  const DType type = job.strategy.precision.communication_type;
  const int64_t ranks = team.size();
  const bool two_levels = team.has_two_levels();
  if (!incoming_) {
    for (Region* scratch : {&outgoing_, &incoming_, &partial_})
      *scratch = plan.buffer(Space::device, Purpose::workspace, type, 0);
  }
  // A very large bucket goes in pieces, to bound the scratch memory. The lower bound keeps messages long on many ranks.
  const int64_t piece = round_up(std::max(4 * job.strategy.slice / ranks, job.strategy.slice / 4), 64);
  for_slices(sum.count, piece, [&](int64_t first, int64_t count) {
    const Region outgoing = type == DType::fp32 && !two_levels ? Region{} : plan.reuse(outgoing_, type, ranks * count);
    const Region incoming = plan.reuse(incoming_, type, team.incoming_slots * count);
    const Region partial = two_levels ? plan.reuse(partial_, DType::fp32, team.host_count() * count) : Region{};
    const Region target = sum.slice(first, count);
    plan.add({.name = "reduce " + layout_of(bucket).name,
              .stream = Stream::comm,
              .reads = {whole, accumulate ? target : Region{}},
              .writes = {target, outgoing, incoming, partial},
              .cost = {.bytes = ranks * target.bytes() + 2 * partial.bytes(),
                       .network = team.reduction.of_size(count * size_of(type))},
              .call = [=, &team](const Launch& launch) {
                const auto rows = [&](const Region& region) {
                  return launch[region].reshaped(region.count / count, count);
                };
                const Tensor terms = launch[whole].reshaped(ranks, whole.count / ranks).column_range(first, count);
                shardwise::reduce_scatter(launch.kernels, launch.communicator, team, launch[target], terms,
                                          {rows(outgoing), rows(incoming), rows(partial)}, accumulate);
              }});
  });
}

void Gradients::add_squares(int bucket, const Region& sum) {
  // At stage 0 every rank holds the whole gradient, and still counts only its shard.
  const Region shard = job.storage[bucket].replicated ? builder.own_part(sum) : sum;
  if (shard.space == Space::host && !host_squares_) {
    host_squares_ =
        zeroed_buffer(builder.plan, "clear norm", Space::host, Purpose::workspace, DType::byte, sizeof(ExactSum));
  }
  const Region total = shard.space == Space::host ? host_squares_ : squares_.of_device;
  builder.plan.add({.name = "norm of " + job.layout.buckets[bucket].name,
                    // On the stream that finished the sum, so that backward does not wait for it.
                    .stream = shard.space == Space::device ? sum_stream() : Stream::host,
                    .reads = {shard, total},
                    .writes = {total},
                    .cost = {.bytes = shard.bytes()},
                    .call = [=](const Launch& launch) {
                      launch.kernels.add_squares(launch[total].row<ExactSum>(), launch[shard]);
                    }});
}

void Gradients::complete_squares() {
  if (host_squares_) copy(builder.plan, "fetch norm", squares_.of_host, host_squares_);
}

void Gradients::update(const Region& device_result) {
  const auto verdict_in = [](const Region& result) {
    return result.slice(offsetof(StepResult, verdict), sizeof(GradientVerdict));
  };
  UpdateWriter writer(builder.plan, builder.disk, job.model, job.strategy.slice,
                      {verdict_in(device_result), verdict_in(builder.host_result)});
  std::vector<UpdateShare> shares(owned.size());
  for (int bucket = 0; bucket < std::ssize(owned); ++bucket) {
    const BucketStorage& storage = job.storage[bucket];
    if (!storage.trained) continue;
    const BucketBuffers& buffers = builder.buckets[bucket];
    UpdateShare& share = shares[bucket] = {.master = buffers.states.front(),
                                           .gradient = owned[bucket],
                                           .weights = buffers.owned_weights,
                                           .runs = tensor_runs(layout_of(bucket), buffers.first_owned, storage.owned)};
    for (size_t state = 1; state < buffers.states.size(); ++state)
      share.states.push_back({buffers.states[state], storage.states[state].block});
    if (!layout_of(bucket).needs_whole_matrices) writer.write(*job.optimizer, layout_of(bucket).name, share);
  }
  write_matrix_updates(builder, writer, shares);
}

}  // namespace shardwise
