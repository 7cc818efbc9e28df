#include "launch/spec/stated_run.h"

#include <algorithm>

#include "launch/inputs/data_sources.h"
#include "launch/spec/offload_config.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

void check_strategy(const Config& config, const Strategy& strategy, const Platform& platform) {
  if (strategy.micro_batch_tokens() > INT32_MAX) {
    refuse(
        "{}: a micro-batch of {} rows x {} tokens is above the limit of {} tokens. Lower "
        "train_micro_batch_size_per_gpu.",
        config.origin("train_micro_batch_size_per_gpu"), strategy.micro_batch, strategy.sequence_length, INT32_MAX);
  }
  const Machine& machine = platform.figures.machine;
  if (machine.is_gpu != platform.hardware.gpu.has_value() || !machine.flops_per_s.contains(strategy.type)) {
    config.reject("hardware", fmt::format("{} has no figures for {} on {}.", platform.figures.name,
                                          name_of(strategy.type), platform.hardware.describe()));
  }
}

AttentionKernel read_attention_kernel(Config& config, const Model& model, Mode mode, DType type,
                                      const Hardware& hardware) {
  constexpr const char* key = "attention_kernel";
  if (config.get<std::string>(key) == "own") return AttentionKernel::own;
  const auto reject = [&](const std::string& cause) { config.reject(key, cause + R"( Set it to "own".)"); };
  if (!hardware.gpu) reject("cuDNN needs a GPU, and this run is on the CPU.");
  if (model.head_size == 0) reject("the model has no attention.");
  if (type == DType::fp32) reject("cuDNN's attention needs bf16 or fp16.");
  if (model.head_size % 8 != 0)
    reject(fmt::format("cuDNN needs a head size that is a multiple of 8, not {}.", model.head_size));
  if (mode == Mode::train && std::ranges::any_of(model.attention_kinds, &AttentionKind::has_dropout))
    reject("the model's attention has a dropout, and cuDNN's masks are not those that the seed gives.");
  return AttentionKernel::cudnn;
}

// It hashes the start of each parameter.
std::string digest_of(const std::vector<Parameter>& parameters, const WeightSource& source) {
  Hash hash;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    std::vector<float> values(std::min<int64_t>(256, parameters[index].elements()));
    source(index, 0, values);
    hash.add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }
  return hash.digest();
}

// A checkpoint replaces the starting weights, unless they are frozen. Then every byte of them counts.
Digests digests_of(const OpenModel& model, const Data& data) {
  std::vector<Parameter> trained = tensors_of(model.tuned.parameters);
  std::erase_if(trained, [&](const Parameter& tensor) { return !model.trained.contains(tensor.name); });
  return {model.base && model.base_hash.empty() ? digest_of(model.base->parameters(), model.base->source())
                                                : model.base_hash,
          trained.empty() ? "" : digest_of(trained, by_parameter(trained, model.trained)),
          data.train ? data.train->fingerprint() : "", data.eval ? data.eval->fingerprint() : ""};
}

void make_benchmark_of(Config& config, const std::string& hardware) {
  for (const char* key : keys_that_bench_leaves_out) config.remove(key);
  config.fill("data.train", random_data_name, "data.train");
  config.fill("save_in_background", false, "save_in_background");
  if (hardware.empty()) return;
  config.remove("hardware");
  config.fill("hardware", hardware, "--hardware");
}

}  // namespace

std::unique_ptr<const StatedRun> read_run(const Request& request, Config config, const std::optional<Hardware>& claimed,
                                          const RankInfo& info, const TokenizingProgress& on_progress) {
  const bool plans = request.command == Command::plan;
  if (request.command == Command::bench) make_benchmark_of(config, request.hardware);
  const Mode mode = request.command == Command::eval || request.plan.evaluation ? Mode::evaluate : Mode::train;
  Platform platform = read_platform(config, claimed, request.hardware, info);
  OpenModel model = open_model(config, request, mode, info.rank, info.ranks);
  const ModelDescription& description = model.description;
  const int blocks = description.model.block_count();
  std::optional<SearchSpace> search_space = read_search_space(config, blocks);
  Strategy strategy =
      read_strategy(config, info.ranks, blocks, platform.hardware, search_space.value_or(SearchSpace{}));
  strategy.attention_kernel = read_attention_kernel(config, model.tuned, mode, strategy.type, platform.hardware);
  std::optional<Path> nvme_path = read_nvme_path(config, strategy, search_space.value_or(SearchSpace{}));
  if (search_space) search_space = narrowed(*search_space, strategy, description.model, nvme_path.has_value());
  if (strategy.tile_tokens > 0 && projections_of(description.model).empty()) config.note_no_effect("tile_mlp");

  OutputOptions output = read_output_options(config, mode, request.files.front());
  strategy.save_in_background = mode == Mode::train && output.saving.in_background == true;
  EarlierConfig earlier_config = request.command == Command::bench ? EarlierConfig() : EarlierConfig(output.folder);
  std::unique_ptr<const Task> task = read_task(config, description, request.workload);
  const bool may_pack = strategy.packs() || (search_space && search_space->micro_batch);
  Data data =
      task->open_data(config, {request.command, description, earlier_config, info.host_cores, on_progress, may_pack});
  strategy = fitted_to_rows(strategy, config, may_pack ? data.longest_sample() : data.sequence_length,
                            data.shown_set() != nullptr ? data.shown_set()->lengths() : RowLengths{}, info.ranks);
  check_strategy(config, strategy, platform);
  const MemoryLimits limits{.device = config.find<int64_t>("memory_limit"),
                            .host = config.find<int64_t>("host_memory_limit"),
                            .disk = config.find<int64_t>("disk_limit")};
  const TrainingSpec training = read_training(config, data, strategy.type, strategy.batch_size(info.ranks), {});
  read_intervals(config, training.steps, output);

  const std::string source_type(name_of(model.base && !model.tuning.adapter ? model.base->type() : DType::fp32));
  const DType save_type = type_named(plans ? config.find<std::string>("save_dtype").value_or(source_type)
                                           : config.get("save_dtype", source_type));
  Digests digests = plans ? Digests{} : digests_of(model, data);

  return std::make_unique<StatedRun>(StatedRun{std::move(config), mode, std::move(platform), std::move(model),
                                               std::move(output), std::move(earlier_config), std::move(task),
                                               std::move(data), std::move(strategy), std::move(search_space), limits,
                                               std::move(nvme_path), training, save_type, std::move(digests)});
}

std::unique_ptr<const StatedRun> read_planned_run(const Request& request, int rank, int ranks, int cores) {
  return read_run(request, {request.files, request.assignments}, std::nullopt,
                  {rank, ranks, std::max(1, cores / ranks), cores});
}

}  // namespace shardwise
