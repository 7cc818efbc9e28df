#include "offload/batch.h"

#include <fmt/format.h>

#include "offload/transfer.h"
#include "runtime/random.h"

namespace shardwise {
namespace {

MicroBatch carve(const Model& model, int64_t tokens, Carver& memory) {
  MicroBatch batch{.positions = memory.take(DType::int32, tokens, 1),
                   .noise_keys = memory.take(DType::uint64, tokens, 1)};
  for (const Input& input : model.inputs) {
    batch.inputs.tensors.emplace_back(input.name, memory.take(input.type, tokens, input.columns));
  }
  return batch;
}

int64_t bytes_of(const Model& model, int64_t tokens) {
  Carver sizes;
  carve(model, tokens, sizes);
  return sizes.used();
}

void read_rows(const MicroBatch& batch, const StepArguments& step, const Rows& rows) {
  for (int64_t row = 0; row + 1 < std::ssize(rows.offsets); ++row) {
    const int32_t first = rows.offsets[row];
    const int32_t length = rows.offsets[row + 1] - first;
    NamedTensors inputs = batch.inputs;
    for (auto& [name, tensor] : inputs.tensors) tensor = tensor.row_range(first, length);
    step.samples->read(rows.first_sample + row, inputs);

    const uint64_t sample_key = child_key(step.noise_key, rows.first_sample + row);
    for (int32_t position = 0; position < length; ++position) {
      *batch.positions.row<int32_t>(first + position) = position;
      *batch.noise_keys.row<uint64_t>(first + position) = child_key(sample_key, position);
    }
  }
}

}  // namespace

Region bring_micro_batch(Plan& plan, const Model& model, int64_t index, int64_t most_tokens) {
  const int64_t bytes = bytes_of(model, most_tokens);
  const Region staged = plan.buffer(Space::host, Purpose::inputs, DType::byte, bytes);
  const Region inputs = plan.buffer(Space::device, Purpose::inputs, DType::byte, bytes);
  plan.add({.name = fmt::format("read micro-batch {}", index),
            .stream = Stream::host,
            .writes = {staged},
            .cost = {.bytes = bytes},
            .call = [=, &model](const Launch& launch) {
              const auto& step = launch.arguments<StepArguments>();
              const Rows& rows = step.micro_batches[index];
              read_rows(view_micro_batch(model, rows, launch[staged]), step, rows);
            }});
  plan.add({.name = fmt::format("copy micro-batch {}", index),
            .stream = Stream::to_device,
            .reads = {staged},
            .writes = {inputs},
            .cost = {.bytes = bytes},
            .call = [=, &model](const Launch& launch) {
              const int64_t used = bytes_of(model, launch.arguments<StepArguments>().micro_batches[index].tokens());
              if (used > 0) launch.kernels.copy(launch[inputs.slice(0, used)], launch[staged.slice(0, used)]);
            }});
  return inputs;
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
              for (int64_t row = 0; step.on_prediction && row + 1 < std::ssize(rows.offsets); ++row) {
                step.on_prediction(rows.first_sample + row,
                                   all.row_range(rows.offsets[row], rows.offsets[row + 1] - rows.offsets[row]));
              }
            }});
}

MicroBatch view_micro_batch(const Model& model, const Rows& rows, const Tensor& buffer) {
  Carver memory(buffer);
  MicroBatch batch = carve(model, rows.tokens(), memory);
  batch.row_offsets = rows.offsets;
  return batch;
}

}  // namespace shardwise
