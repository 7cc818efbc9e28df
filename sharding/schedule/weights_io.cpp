#include "sharding/schedule/weights_io.h"

#include <algorithm>

#include "offload/transfer.h"
#include "runtime/error.h"
#include "sharding/schedule/plan_builder.h"

namespace shardwise {
namespace {

// Shorter than a step's slices: these are not timed, and their staging counts in every job's host arena.
int64_t slice_of(const Job& job) { return divide_up(job.strategy.slice, 8); }

// A plan's argument is one source or sink, or with a `state`, one for each state.
template <class Call>
const Call* call_for(const Launch& launch, std::string_view state) {
  if (state.empty()) return &launch.arguments<Call>();
  const auto& calls = launch.arguments<std::map<std::string_view, Call>>();
  return calls.contains(state) ? &calls.at(state) : nullptr;
}

void read_values(Plan& plan, const Bucket& bucket, int64_t first, const Region& values, std::string_view state = {}) {
  plan.add({.name = "read " + bucket.name,
            .stream = Stream::host,
            .writes = {values},
            .call = [=, &bucket](const Launch& launch) {
              const std::span all(launch[values].row<float>(), values.count);
              const auto* source =
                  state.empty() ? &launch.arguments<StartingWeights>().values : call_for<WeightSource>(launch, state);
              expect(source != nullptr, "an optimizer state has no source");
              std::ranges::fill(all, 0);  // the padding
              bucket.for_runs(first, values.count, [&](int parameter, int64_t element, int64_t offset, int64_t count) {
                (*source)(parameter, element, all.subspan(offset, count));
              });
            }});
}

void quantize_run(const WeightSource& source, int parameter, int64_t first, int64_t count, std::span<Nf4Block> blocks) {
  const WeightSource from_first = [&](int /*parameter*/, int64_t done, std::span<float> values) {
    source(parameter, first + done, values);
  };
  read_in_runs(from_first, parameter, count, [&](int /*parameter*/, int64_t done, std::span<const float> values) {
    quantize_nf4(blocks.subspan(nf4_blocks(done), nf4_blocks(std::ssize(values))), values);
  });
}

// Only the packed form is staged, so the floats never take more than a short run.
void load_quantized(Plan& plan, const Bucket& bucket, const BucketBuffers& buffers, int64_t owned, int64_t slice,
                    Staging& staging) {
  for_slices(owned, round_up(slice, Nf4Block::elements), [&](int64_t first, int64_t count) {
    const Region staged = staging.next(DType::byte, nf4_bytes(count));
    const auto read = [=, &bucket, start = buffers.first_owned + first](const Launch& launch) {
      const auto& source = launch.arguments<StartingWeights>();
      const std::span all(launch[staged].row<Nf4Block>(), nf4_blocks(count));
      std::ranges::fill(all, Nf4Block{});  // the padding
      bucket.for_runs(start, count, [&](int parameter, int64_t element, int64_t offset, int64_t length) {
        const std::span blocks = all.subspan(nf4_blocks(offset), nf4_blocks(length));
        source.packed ? source.packed(parameter, element, blocks)
                      : quantize_run(source.values, parameter, element, length, blocks);
      });
    };
    plan.add({.name = "read " + bucket.name, .stream = Stream::host, .writes = {staged}, .call = read});
    copy(plan, "load " + bucket.name, buffers.owned_weights.slice(nf4_bytes(first), staged.count), staged);
  });
}

// `values` has `parts` equal parts, one from each shard, that start at element `first` of their shards.
void write_values(Plan& plan, const Bucket& bucket, int64_t first, int64_t parts, const Region& values,
                  std::string_view state = {}) {
  plan.add({.name = "write " + bucket.name,
            .stream = Stream::host,
            .reads = {values},
            .call = [=, &bucket](const Launch& launch) {
              const auto* sink = call_for<WeightSink>(launch, state);
              if (sink == nullptr) return;
              const Tensor rows = launch[values].reshaped(parts, values.count / parts);
              for (int64_t part = 0; part < parts; ++part) {
                bucket.for_runs(part * bucket.shard + first, rows.columns,
                                [&](int parameter, int64_t element, int64_t offset, int64_t count) {
                                  const std::span run(rows.row<const float>(part) + offset, count);
                                  (*sink)(parameter, element, run);
                                });
              }
            }});
}

}  // namespace

Plan load_plan(const Job& job) {
  PlanBuilder builder(job);
  Plan& plan = builder.plan;
  Staging exact(plan, Space::host, Purpose::workspace);
  Staging rounded(plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    const BucketBuffers& buffers = builder.buckets[index];
    if (bucket.quantized) {
      load_quantized(plan, bucket, buffers, job.storage[index].owned, slice_of(job), exact);
      continue;
    }
    const Region weights = buffers.owned_weights;
    const Region master = job.storage[index].trained ? buffers.states.at(master_state) : weights;
    for_slices(weights.count, slice_of(job), [&](int64_t first, int64_t count) {
      Region values = exact.next(DType::fp32, count);
      read_values(plan, bucket, buffers.first_owned + first, values);
      if (master != weights) copy(plan, "load master of " + bucket.name, master.slice(first, count), values);
      if (weights.type != DType::fp32) {
        const Region from = std::exchange(values, rounded.next(weights.type, count));
        plan.add({.name = "round " + bucket.name,
                  .stream = Stream::host,
                  .reads = {from},
                  .writes = {values},
                  .call = [=](const Launch& launch) { launch.kernels.convert(launch[values], launch[from]); }});
      }
      copy(plan, "load " + bucket.name, weights.slice(first, count), values);
    });
    for (const auto& [name, moment] : buffers.states) {
      if (name != master_state) clear(plan, "clear moment of " + bucket.name, moment);
    }
  }
  return std::move(plan);
}

Plan load_moments_plan(const Job& job) {
  PlanBuilder builder(job);
  Staging on_host(builder.plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    for (const OptimizerState& state : job.storage[index].states) {
      if (state.name == master_state) continue;
      const Region moment = builder.buckets[index].states.at(state.name);
      for_slices(moment.count, slice_of(job), [&](int64_t first, int64_t count) {
        const Region values = on_host.next(DType::fp32, count);
        read_values(builder.plan, bucket, builder.buckets[index].first_owned + first, values, state.name);
        copy(builder.plan, "load moment of " + bucket.name, moment.slice(first, count), values);
      });
    }
  }
  return std::move(builder.plan);
}

Plan save_state_plan(const Job& job) {
  PlanBuilder builder(job);
  Staging on_host(builder.plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    for (const OptimizerState& state : job.storage[index].states) {
      const Region held = builder.buckets[index].states.at(state.name);
      const Region shard = job.strategy.stage == 0 ? builder.own_part(held) : held;
      for_slices(shard.count, slice_of(job), [&](int64_t first, int64_t count) {
        const Region values = shard.space == Space::host ? shard.slice(first, count) : on_host.next(DType::fp32, count);
        if (shard.space == Space::device) copy(builder.plan, "fetch " + bucket.name, values, shard.slice(first, count));
        write_values(builder.plan, bucket, job.rank * bucket.shard + first, 1, values, state.name);
      });
    }
  }
  return std::move(builder.plan);
}

Plan save_plan(const Job& job) {
  PlanBuilder builder(job);
  Plan& plan = builder.plan;
  Staging on_device(plan, Space::device, Purpose::workspace);
  Staging on_host(plan, Space::host, Purpose::workspace);
  const int64_t parts = job.strategy.stage == 0 ? 1 : job.ranks;
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    if (bucket.frozen) continue;
    const Region master = builder.buckets[index].states.at(master_state);
    for_slices(master.count, divide_up(slice_of(job), parts), [&](int64_t first, int64_t count) {
      Region values = master.slice(first, count);
      if (parts > 1) {
        const Region part = std::exchange(values, on_device.next(DType::fp32, parts * count));
        copy(plan, "stage " + bucket.name, builder.own_part(values), part);
        builder.all_gather("gather master of " + bucket.name, values, builder.own_part(values));
      }
      if (job.rank != 0) return;
      if (values.space == Space::device) {
        const Region from = std::exchange(values, on_host.next(DType::fp32, values.count));
        copy(plan, "fetch " + bucket.name, values, from);
      }
      write_values(plan, bucket, first, parts, values);
    });
  }
  return std::move(plan);
}

}  // namespace shardwise
