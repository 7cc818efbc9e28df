#include "launch/spec/run_spec.h"

#include "launch/hardware/back_end.h"
#include "launch/output/progress.h"
#include "launch/spec/strategy_config.h"
#include "launch/spec/training_config.h"
#include "models/hf/folder.h"
#include "models/hf/hub.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

ModelDescription read_model(Config& config, const Request& request) {
  if (!config.has_section("model") && request.workload == nullptr) {
    config.reject("model.from", "a config needs a model: a Hugging Face folder there, or the sizes of a fresh one.");
  }
  std::optional<Path> folder;
  if (const auto from = config.find<std::string>("model.from")) {
    folder = fetch_model_folder(*from, /*with_weights=*/request.command != Command::plan);
    if (!folder) config.reject("model.from", missing_model_advice(*from));
  }
  if (request.workload != nullptr) return describe_own_model(request.workload->name, request.workload->model, folder);
  ModelDescription description = describe_model(folder, config.model_overrides());
  if (!folder) config.resolve("model", description.config);
  return description;
}

std::optional<HardwareFile> read_hardware_key(Config& config, const Request& request) {
  const std::optional<std::string> stated = config.find<std::string>("hardware");
  if (request.hardware.empty() && !stated) return std::nullopt;
  return open_hardware(request.hardware.empty() ? stated.value_or("") : request.hardware);
}

Saving read_saving(Config& config) {
  const double minutes = config.find<double>("save_minutes").value_or(0);
  return {.steps = config.get<int64_t>("save_steps", 500),
          .minutes = minutes,
          .kept = config.get<int64_t>("save_total_limit", 2),
          .was_asked_for = minutes > 0 || config.peek<int64_t>("save_steps") > 0};
}

}  // namespace

Config read_config(const Request& request, Communicator& communicator) {
  std::unique_ptr<Config> config;
  fail_together(communicator, [&] { config = std::make_unique<Config>(request.files, request.assignments); });
  return std::move(*config);
}

RunSpec::RunSpec(const Request& request, Config its_config, std::optional<Hardware> claimed, const RankInfo& rank_info)
    : config(std::move(its_config)),
      hardware_file(read_hardware_key(config, request)),
      hardware(claimed ? std::move(*claimed) : planned_hardware(config, installed_cuda(), hardware_file)),
      figures(hardware_file ? *hardware_file : nearest_hardware(hardware.gpu)),
      description(read_model(config, request)) {
  const Model& model = description.model;
  search_space = read_search_space(config, model.block_count());
  Strategy strategy =
      read_strategy(config, rank_info.ranks, model.block_count(), hardware, search_space.value_or(SearchSpace{}));
  // The bits depend on the micro-batch size, so it must not follow the ranks or the memory. It stays at 1.
  if (search_space && strategy.reproducible) search_space->micro_batch = false;
  output_dir = config.get("output_dir", ("runs" / Path(request.files.front()).stem()).string());
  Console silent(false);
  Progress progress(rank_info.console != nullptr ? *rank_info.console : silent, /*steps=*/0, /*logging_steps=*/1);
  data = request.workload != nullptr ? own_data(config, *request.workload, request.command)
                                     : open_data(config, description, request.command, output_dir,
                                                 {.threads = rank_info.host_cores,
                                                  .on_progress = std::bind_front(&Progress::tokenizing, &progress)});
  progress.finish();
  strategy.sequence_length = data.sequence_length;
  if (strategy.micro_batch_tokens() > INT32_MAX) {
    refuse(
        "{}: a micro-batch of {} rows x {} tokens is above the limit of {} tokens. Lower "
        "train_micro_batch_size_per_gpu.",
        config.origin("train_micro_batch_size_per_gpu"), strategy.micro_batch, data.sequence_length, INT32_MAX);
  }

  Machine& machine = figures.machine;
  if (rank_info.local_ranks > 0) machine.ranks_per_host = rank_info.local_ranks;
  if (!hardware_file && (rank_info.local_ranks > 0 || !machine.is_gpu)) machine.cores = rank_info.host_cores;
  const int planned_cores = std::max(1, machine.cores / std::min(rank_info.ranks, machine.ranks_per_host));
  threads = config.get("threads", rank_info.local_ranks > 0 ? rank_info.cores : planned_cores);
  if (machine.is_gpu != hardware.gpu.has_value() || !machine.flops_per_s.contains(strategy.type)) {
    config.reject("hardware", fmt::format("{} has no figures for {} on {}.", figures.name, name_of(strategy.type),
                                          hardware.describe()));
  }
  if (strategy.tf32 && figures.tf32_flops_per_s) machine.flops_per_s[DType::fp32] = *figures.tf32_flops_per_s;
  stall_timeout = read_stall_timeout(config);
  const Mode mode = request.command == Command::eval || request.plans_evaluation ? Mode::evaluate : Mode::train;
  job = std::make_unique<const Job>(model, strategy,
                                    JobContext{mode, rank_info.rank, rank_info.ranks, workspace_bytes(strategy)});

  begin_at({});
  limits = {.device = config.find<int64_t>("memory_limit"), .host = config.find<int64_t>("host_memory_limit")};
  logging_steps = config.get<int64_t>("logging_steps", 10);
  saving = read_saving(config);
  if (mode == Mode::train) monitors = read_monitor_folders(config);
  const Json resume = config.get<Json>("resume_from_checkpoint", true);
  may_resume = resume != false;
  if (resume.is_string()) resume_from = resume.get<std::string>();
  resume_with_changes = config.get("resume_with_changes", false);
  if (const auto name = config.find<std::string>("save_dtype")) save_type = type_named(*name);
  shard_bytes = config.find<int64_t>("max_shard_size").value_or(usual_shard_bytes);
  keys_without_effect = config.keys_without_effect();
}

int64_t RunSpec::workspace_bytes(const Strategy& strategy) const {
  return hardware.workspace_bytes(kernel_needs(description.model, strategy), threads);
}

Deployment RunSpec::deployment() const { return {figures.machine, job->strategy.type, job->ranks, threads}; }

std::optional<double> RunSpec::predicted_step() const {
  return hardware_file || search_space ? std::optional(predict_step(*job, deployment())) : std::nullopt;
}

void RunSpec::adopt(const Strategy& strategy) {
  job = std::make_unique<const Job>(description.model, strategy,
                                    JobContext{job->mode, job->rank, job->ranks, workspace_bytes(strategy)});
  resolve_strategy(config, strategy);
}

void RunSpec::begin_at(const TrainingState& state) {
  const int64_t batch_size = job->batch_size();
  run_samples =
      read_run_length(config, batch_size, data.train ? std::optional(data.train->count()) : std::nullopt, state);
  if (run_samples) steps = state.step + divide_up(*run_samples - state.samples, batch_size);
  training = read_training(config, job->strategy.type, steps, data.has_eval);
}

}  // namespace shardwise
