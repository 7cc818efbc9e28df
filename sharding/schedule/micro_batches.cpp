#include "sharding/schedule/micro_batches.h"

#include <fmt/format.h>

#include "offload/transfer.h"
#include "runtime/error.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

// cuBLAS is fastest where every dimension is a multiple of 16 bytes.
constexpr int64_t target_multiple = 8;

const std::string& target_input(const Model& model) { return model.units.back()->traits().targets; }

MicroBatch carve(const Model& model, int64_t tokens, int64_t list_entries, Carver& memory) {
  MicroBatch batch{.positions = memory.take(DType::int32, tokens, 1),
                   .noise_keys = memory.take(DType::uint64, tokens, 1)};
  for (const Input& input : model.inputs) {
    batch.inputs.tensors.emplace_back(input.name, memory.take(input.type, tokens, input.columns));
  }
  if (list_entries > 0 && !target_input(model).empty()) {
    batch.target_list = {memory.take(DType::int32, list_entries, 1), memory.take(DType::int32, list_entries, 1),
                         memory.take(DType::int32, tokens, 1)};
  }
  return batch;
}

int64_t bytes_of(const Model& model, int64_t tokens, int64_t list_entries) {
  Carver sizes;
  carve(model, tokens, list_entries, sizes);
  return sizes.used();
}

// 0 for no list.
int64_t list_entries_of(const Rows& rows) {
  if (rows.masked == 0 && rows.tokens() % target_multiple == 0) return 0;
  return round_up(std::max<int64_t>(1, rows.tokens() - rows.masked), target_multiple);
}

void list_targets(const TargetList& list, const Tensor& targets, const Rows& rows) {
  const auto entries = static_cast<int32_t>(list.tokens.rows);
  std::fill_n(list.tokens.row<int32_t>(), entries, 0);
  std::fill_n(list.targets.row<int32_t>(), entries, no_target);
  int32_t listed = 0;
  for (int32_t token = 0; token < targets.rows; ++token) {
    const int32_t target = *targets.row<int32_t>(token);
    *list.places.row<int32_t>(token) = target == no_target ? entries : listed;
    if (target == no_target) continue;
    if (listed == rows.tokens() - rows.masked) {
      refuse(
          "the shapes of the samples in the micro-batch of sample {} count {} masked tokens, but fewer have no_target.",
          rows.samples.front(), rows.masked);
    }
    *list.tokens.row<int32_t>(listed) = token;
    *list.targets.row<int32_t>(listed++) = target;
  }
}

void read_rows(const Model& model, const Tensor& staging, const StepArguments& step, const Rows& rows) {
  const MicroBatch batch = view_micro_batch(model, rows, staging);
  for (int64_t row = 0; row + 1 < std::ssize(rows.offsets); ++row) {
    const int32_t first = rows.offsets[row];
    const int32_t length = rows.offsets[row + 1] - first;
    NamedTensors inputs = batch.inputs;
    for (auto& [name, tensor] : inputs.tensors) tensor = tensor.row_range(first, length);
    step.samples->read(rows.samples[row], inputs);

    const uint64_t sample_key = child_key(step.noise_key, rows.samples[row]);
    for (int32_t position = 0; position < length; ++position) {
      *batch.positions.row<int32_t>(first + position) = position;
      *batch.noise_keys.row<uint64_t>(first + position) = child_key(sample_key, position);
    }
  }
  if (batch.target_list) list_targets(batch.target_list, batch.inputs[target_input(model)], rows);
}

}  // namespace

int64_t micro_batch_bytes(const Model& model, int64_t most_tokens) {
  return bytes_of(model, most_tokens, round_up(most_tokens, target_multiple));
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
              const int64_t used = bytes_of(model, rows.tokens(), list_entries_of(rows));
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
              for (int64_t row = 0; step.on_prediction && row + 1 < std::ssize(rows.offsets); ++row) {
                step.on_prediction(rows.samples[row],
                                   all.row_range(rows.offsets[row], rows.offsets[row + 1] - rows.offsets[row]));
              }
            }});
}

MicroBatch view_micro_batch(const Model& model, const Rows& rows, const Tensor& buffer) {
  Carver memory(buffer);
  MicroBatch batch = carve(model, rows.tokens(), list_entries_of(rows), memory);
  batch.row_offsets = rows.offsets;
  return batch;
}

}  // namespace shardwise
