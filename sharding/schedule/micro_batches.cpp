#include "sharding/schedule/micro_batches.h"

#include <fmt/format.h>

#include <numeric>

#include "offload/transfer.h"
#include "runtime/numerics/random.h"
#include "runtime/objective.h"
#include "sharding/prefixes.h"
#include "sharding/read_rows.h"

namespace shardwise {
namespace {

PrefixTree carve_prefix_tree(const MicroBatchSize& size, Carver& memory) {
  const auto numbers = [&](int64_t count) { return memory.take(DType::int32, count, 1); };
  return {.nodes = numbers(size.tokens),
          .firsts = numbers(size.distinct),
          .copies = {numbers(size.distinct + 1), numbers(size.tokens)},
          .first_copies = {numbers(size.tokens + 1)},
          .ids = numbers(size.distinct),
          .positions = numbers(size.distinct),
          .repeats = numbers(size.rows)};
}

MicroBatch carve(const Model& model, const MicroBatchSize& size, Carver& memory) {
  MicroBatch batch{.positions = memory.take(DType::int32, size.tokens, 1),
                   .noise_keys = memory.take(DType::uint64, size.tokens, 1)};
  for (const Input& input : model.inputs)
    batch.inputs.tensors.emplace_back(input.name, memory.take(input.type, size.tokens, input.columns));
  if (size.distinct > 0) batch.prefixes = carve_prefix_tree(size, memory);
  if (const Head* head = as_head(*model.units.back())) {
    batch.prepared = head->carve_prepared(memory, size);
    batch.read = carve_read_rows(memory, size, head->picks(batch).most);
  }
  return batch;
}

int64_t bytes_of(const Model& model, const MicroBatchSize& size) {
  Carver sizes;
  carve(model, size, sizes);
  return sizes.used();
}

void fill_micro_batch(const Model& model, const Tensor& staging, const StepArguments& step, const Rows& rows) {
  const MicroBatch batch = view_micro_batch(model, rows, staging);
  for (size_t number = 0; number < rows.samples.size(); ++number) {
    const int32_t first = rows.sample_start(number);
    const int32_t length = rows.sample_start(number + 1) - first;
    NamedTensors inputs = batch.inputs;
    for (auto& [name, tensor] : inputs.tensors) tensor = tensor.row_range(first, length);
    step.samples->read(rows.samples[number], inputs);

    const uint64_t sample_key = child_key(step.noise_key, rows.samples[number]);
    for (int32_t token = 0; token < length; ++token)
      *batch.noise_keys.row<uint64_t>(first + token) = child_key(sample_key, token);
  }
  for (size_t row = 0; row + 1 < rows.offsets.size(); ++row)
    std::iota(batch.positions.row<int32_t>(rows.offsets[row]), batch.positions.row<int32_t>(rows.offsets[row + 1]), 0);
  if (batch.prefixes) fill_prefix_tree(batch, rows);
  const Head* head = as_head(*model.units.back());
  if (head == nullptr || rows.tokens() == 0) return;
  head->prepare(batch);
  if (batch.read) fill_read_rows(batch, head->picks(batch).offsets);
}

// After a failure the micro-batch is all zeros, since a GPU's passes over it may have been launched already.
void read_rows(const Model& model, const Tensor& staging, const StepArguments& step, const Rows& rows) {
  if (!step.failure->attempt([&] { fill_micro_batch(model, staging, step, rows); }))
    std::fill_n(staging.data, staging.bytes(), std::byte{});
}

}  // namespace

int64_t micro_batch_bytes(const Model& model, int64_t most_tokens, bool shares_prefixes) {
  return bytes_of(model, {.tokens = most_tokens, .rows = most_tokens, .distinct = shares_prefixes ? most_tokens : 0});
}

Region bring_micro_batch(Plan& plan, const Model& model, const Region& staging, Counter index) {
  const Region inputs = plan.buffer(Space::device, Purpose::inputs, DType::byte, staging.count);
  plan.add({.name = fmt::format("read micro-batch {}", index.first),
            .stream = Stream::input,
            .reads = {index.first == 0 ? staging : Region{}},
            .writes = {staging},
            .cost = {.bytes = staging.bytes()},
            .call =
                [=, &model](const Launch& launch) {
                  const auto& step = launch.arguments<StepArguments>();
                  if (index.first > 0 || !step.first_is_staged)
                    read_rows(model, launch[staging], step, step.micro_batches[index.at(launch)]);
                },
            .on_host = true});
  plan.add({.name = fmt::format("copy micro-batch {}", index.first),
            .stream = Stream::input,
            .reads = {staging},
            .writes = {inputs},
            .cost = {.bytes = staging.bytes()},
            .call = [=, &model](const Launch& launch) {
              const Rows& rows = launch.arguments<StepArguments>().micro_batches[index.at(launch)];
              const int64_t used = rows.tokens() > 0 ? bytes_of(model, rows.size()) : 0;
              if (used > 0) launch.kernels.copy(launch[inputs.slice(0, used)], launch[staging.slice(0, used)]);
            }});
  return inputs;
}

void read_ahead(Plan& plan, const Model& model, const Region& staging) {
  plan.add({.name = "read the next step's micro-batch 0",
            .stream = Stream::input,
            .writes = {staging},
            .cost = {.bytes = staging.bytes()},
            .call =
                [=, &model](const Launch& launch) {
                  const auto& step = launch.arguments<StepArguments>();
                  read_rows(model, launch[staging], step, step.read_ahead);
                },
            .on_host = true});
}

void deliver_predictions(Plan& plan, int64_t index, const Region& predictions, int64_t width) {
  const Region fetched =
      copy_across(plan, fmt::format("fetch predictions {}", index), Purpose::activations, predictions);
  plan.add({.name = fmt::format("deliver predictions {}", index),
            .stream = Stream::host,
            .reads = {fetched},
            .call = [=](const Launch& launch) {
              const auto& step = launch.arguments<StepArguments>();
              const Rows& rows = step.micro_batches[index];
              const Tensor all = launch[fetched].reshaped(rows.tokens(), width);
              for (size_t number = 0; step.on_prediction && number < rows.samples.size(); ++number) {
                const int32_t first = rows.sample_start(number);
                const Tensor part = all.row_range(first, rows.sample_start(number + 1) - first);
                step.failure->attempt([&] { step.on_prediction(rows.samples[number], part); });
              }
            }});
}

MicroBatch view_micro_batch(const Model& model, const Rows& rows, const Tensor& buffer) {
  Carver memory(buffer);
  MicroBatch batch = carve(model, rows.size(), memory);
  batch.row_offsets = rows.offsets;
  batch.sample_rows = rows.sample_rows;
  batch.samples = rows.samples;
  batch.masked_before = rows.masked_before;
  batch.prefixes.row_offsets = rows.distinct_offsets;
  return batch;
}

}  // namespace shardwise
