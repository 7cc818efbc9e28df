#include "sharding/schedule/weights_io.h"

#include <algorithm>

#include "offload/transfer.h"
#include "sharding/schedule/plan_builder.h"

namespace shardwise {
namespace {

// Loading and saving use shorter slices than a step: their speed matters less, and their staging is in the host arena.
int64_t slice_of(const Job& job) { return round_up(divide_up(job.strategy.slice, 8), 64); }

// Reads values of `state`, or the starting weights if that is null.
void read_values(Plan& plan, const Bucket& bucket, int64_t first, const Region& values,
                 const StoredState* state = nullptr) {
  plan.add({.name = "read " + bucket.name,
            .stream = Stream::host,
            .writes = {values},
            .call = [=, &bucket](const Launch& launch) {
              const std::span all(launch[values].row<float>(), values.count);
              std::ranges::fill(all, 0);  // the padding
              const auto read = [&](int parameter, int64_t element, int64_t offset, int64_t count) {
                const std::span run = all.subspan(offset, count);
                if (state == nullptr) return launch.arguments<StartingWeights>().values(parameter, element, run);
                launch.arguments<StateReader>()(state->name, state->block, parameter, element, run);
              };
              bucket.in_blocks(state != nullptr ? state->block : 1).for_runs(first, values.count, read);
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
void load_quantized(PlanBuilder& builder, const Bucket& bucket, const BucketBuffers& buffers, int64_t owned,
                    Staging& staging) {
  for_slices(owned, round_up(slice_of(builder.job), Nf4Block::elements), [&](int64_t first, int64_t count) {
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
    builder.plan.add({.name = "read " + bucket.name, .stream = Stream::host, .writes = {staged}, .call = read});
    builder.disk.copy("load " + bucket.name, buffers.owned_weights.slice(nf4_bytes(first), staged.count), staged);
  });
}

// `values` has `parts` equal parts, one from each shard, that start at element `first` of their shards.
void write_values(Plan& plan, const Bucket& bucket, int64_t first, int64_t parts, const Region& values) {
  plan.add({.name = "write " + bucket.name,
            .stream = Stream::host,
            .reads = {values},
            .call = [=, &bucket](const Launch& launch) {
              const Tensor rows = launch[values].reshaped(parts, values.count / parts);
              for (int64_t part = 0; part < parts; ++part) {
                bucket.for_runs(part * bucket.shard + first, rows.columns,
                                [&](int parameter, int64_t element, int64_t offset, int64_t count) {
                                  const std::span run(rows.row<const float>(part) + offset, count);
                                  launch.arguments<WeightSink>()(parameter, element, run);
                                });
              }
            }});
}

// Returns `values` in `type`, on the host.
Region converted(Plan& plan, const Bucket& bucket, const Region& values, DType type, Staging& staging) {
  if (values.type == type) return values;
  const Region result = staging.next(type, values.count);
  if (type != DType::byte) {
    convert(plan, "convert " + bucket.name, Stream::host, result, values);
    return result;
  }
  plan.add({.name = "convert " + bucket.name,
            .stream = Stream::host,
            .reads = {values},
            .writes = {result},
            .call = [=](const Launch& launch) {
              narrow(launch[result].data, type, std::span(launch[values].row<const float>(), values.count));
            }});
  return result;
}

// The disk gets its zeros from the host.
void clear_state(PlanBuilder& builder, const std::string& name, const Region& state, Staging& staging) {
  if (state.space != Space::disk) return clear(builder.plan, name, state);
  for_slices(state.count, slice_of(builder.job), [&](int64_t first, int64_t count) {
    const Region zeros = staging.next(state.type, count);
    clear(builder.plan, name, zeros);
    builder.disk.copy(name, state.slice(first, count), zeros);
  });
}

// `values` start at value `first` of this rank's shard of the state.
void hand_over(const Job& job, const Bucket& bucket, const StoredState& state, int64_t first, const Tensor& values,
               const StateSink& sink) {
  const Bucket layout = bucket.in_blocks(state.block);
  layout.for_runs(job.slot() * layout.shard + first, values.columns,
                  [&](int parameter, int64_t element, int64_t offset, int64_t count) {
                    sink(state.name, parameter, element, values.column_range(offset, count));
                  });
}

// Calls visit(bucket number, state number, offset in the snapshot) for each shard that a checkpoint holds.
template <class Visit>
void for_saved_shards(const Job& job, const Visit& visit) {
  int64_t offset = 0;
  for (size_t index = 0; index < job.storage.size(); ++index) {
    const std::vector<StoredState>& states = job.storage[index].states;
    for (size_t state = 0; state < states.size(); ++state) {
      visit(index, state, offset);
      offset += job.layout.buckets[index].shard / states[state].block * size_of(states[state].type);
    }
  }
}

}  // namespace

// The weights are rounded from the master weights as those are stored, so a run that resumes finds the same.
Plan load_plan(const Job& job) {
  PlanBuilder builder(job);
  Plan& plan = builder.plan;
  Staging exact(plan, Space::host, Purpose::workspace);
  Staging as_master(plan, Space::host, Purpose::workspace);
  Staging as_weights(plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    const BucketBuffers& buffers = builder.buckets[index];
    if (bucket.quantized) {
      load_quantized(builder, bucket, buffers, job.storage[index].owned, exact);
      continue;
    }
    const Region weights = buffers.owned_weights;
    const Region master = job.storage[index].trained ? buffers.states.front() : weights;
    for_slices(weights.count, slice_of(job), [&](int64_t first, int64_t count) {
      Region values = exact.next(DType::fp32, count);
      read_values(plan, bucket, buffers.first_owned + first, values);
      if (master != weights) {
        values = converted(plan, bucket, values, master.type, as_master);
        builder.disk.copy("load master of " + bucket.name, master.slice(first, count), values);
      }
      values = converted(plan, bucket, values, weights.type, as_weights);
      builder.disk.copy("load " + bucket.name, weights.slice(first, count), values);
    });
    for (size_t state = 1; state < buffers.states.size(); ++state)
      clear_state(builder, "clear state of " + bucket.name, buffers.states[state], exact);
  }
  return std::move(plan);
}

Plan load_states_plan(const Job& job) {
  PlanBuilder builder(job);
  Staging exact(builder.plan, Space::host, Purpose::workspace);
  Staging rounded(builder.plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    const BucketBuffers& buffers = builder.buckets[index];
    for (size_t number = 1; number < buffers.states.size(); ++number) {
      const StoredState& state = job.storage[index].states[number];
      for_slices(state.count, slice_of(job), [&](int64_t first, int64_t count) {
        const Region values = exact.next(DType::fp32, count);
        read_values(builder.plan, bucket, buffers.first_owned / state.block + first, values, &state);
        builder.disk.copy("load state of " + bucket.name, buffers.states[number].slice(first, count),
                          converted(builder.plan, bucket, values, state.type, rounded));
      });
    }
  }
  return std::move(builder.plan);
}

Plan save_state_plan(const Job& job) {
  PlanBuilder builder(job);
  Plan& plan = builder.plan;
  Staging on_host(plan, Space::host, Purpose::workspace);
  for_saved_shards(job, [&](size_t index, size_t number, int64_t offset) {
    const Bucket& bucket = job.layout.buckets[index];
    const StoredState& state = job.storage[index].states[number];
    const Region held = builder.buckets[index].states[number];
    const Region shard = job.storage[index].replicated ? builder.own_part(held) : held;
    if (builder.snapshot) {
      const Region copied{builder.snapshot.buffer, Space::host, shard.type, offset, shard.count};
      return builder.disk.copy("fetch " + bucket.name, copied, shard);
    }
    for_slices(shard.count, slice_of(job), [&](int64_t first, int64_t count) {
      const Region part = shard.slice(first, count);
      const Region values = part.space == Space::host ? part : on_host.next(part.type, count);
      if (values != part) builder.disk.copy("fetch " + bucket.name, values, part);
      plan.add({.name = "write " + bucket.name,
                .stream = Stream::host,
                .reads = {values},
                .call = [=, &job, &bucket, &state](const Launch& launch) {
                  hand_over(job, bucket, state, first, launch[values], launch.arguments<StateSink>());
                }});
    });
  });
  if (builder.snapshot) {
    plan.result_op = static_cast<int>(plan.ops.size());
    plan.add({.name = "finish snapshot",
              .stream = Stream::host,
              .reads = {builder.snapshot},
              .writes = {builder.snapshot},
              .call = [](const Launch& /*launch*/) {}});
  }
  return std::move(plan);
}

void read_snapshot(const Job& job, std::byte* snapshot, const StateSink& sink) {
  for_saved_shards(job, [&](size_t index, size_t number, int64_t offset) {
    const Bucket& bucket = job.layout.buckets[index];
    const StoredState& state = job.storage[index].states[number];
    const Tensor shard = Tensor::dense(snapshot + offset, state.type, 1, bucket.shard / state.block);
    // A slice is hashed while it is still in the cache from being written.
    for_slices(shard.columns, slice_of(job), [&](int64_t first, int64_t count) {
      hand_over(job, bucket, state, first, shard.column_range(first, count), sink);
    });
  });
}

Plan save_plan(const Job& job) {
  PlanBuilder builder(job);
  Plan& plan = builder.plan;
  Staging on_device(plan, Space::device, Purpose::workspace);
  Staging on_host(plan, Space::host, Purpose::workspace);
  Staging widened(plan, Space::host, Purpose::workspace);
  for (size_t index = 0; index < builder.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    if (bucket.frozen) continue;
    const int64_t parts = job.storage[index].replicated ? 1 : job.ranks;
    const Region master = builder.buckets[index].states.front();
    for_slices(master.count, divide_up(slice_of(job), parts), [&](int64_t first, int64_t count) {
      Region values = master.slice(first, count);
      if (parts > 1) {
        const Region part = std::exchange(values, on_device.next(master.type, parts * count));
        builder.disk.copy("stage " + bucket.name, builder.own_part(values), part);
        builder.all_gather("gather master of " + bucket.name, values);
      }
      if (job.rank != 0) return;
      if (values.space != Space::host) {
        const Region from = std::exchange(values, on_host.next(master.type, values.count));
        builder.disk.copy("fetch " + bucket.name, values, from);
      }
      write_values(plan, bucket, first, parts, converted(plan, bucket, values, DType::fp32, widened));
    });
  }
  return std::move(plan);
}

}  // namespace shardwise
