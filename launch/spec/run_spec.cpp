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

ModelDescription read_model(Settings& settings, const Request& request) {
  if (!settings.has_section("model") && request.workload == nullptr) {
    settings.reject("model.from", "a config needs a model: a Hugging Face folder there, or the sizes of a fresh one.");
  }
  std::optional<Path> folder;
  if (const auto from = settings.find<std::string>("model.from")) {
    folder = fetch_model_folder(*from, /*with_weights=*/request.command != Command::plan);
    if (!folder) settings.reject("model.from", missing_model_advice(*from));
  }
  if (request.workload != nullptr) return describe_own_model(request.workload->name, request.workload->model, folder);
  ModelDescription description = describe_model(folder, settings.model_overrides());
  if (!folder) settings.resolve("model", description.config);
  return description;
}

std::optional<HardwareFile> read_hardware_key(Settings& settings, const Request& request) {
  const std::optional<std::string> stated = settings.find<std::string>("hardware");
  if (request.hardware.empty() && !stated) return std::nullopt;
  return open_hardware(request.hardware.empty() ? stated.value_or("") : request.hardware);
}

Saving read_saving(Settings& settings) {
  const double minutes = settings.find<double>("save_minutes").value_or(0);
  return {.steps = settings.get<int64_t>("save_steps", 500),
          .minutes = minutes,
          .kept = settings.get<int64_t>("save_total_limit", 2),
          .was_asked_for = minutes > 0 || settings.peek<int64_t>("save_steps") > 0};
}

}  // namespace

Settings read_settings(const Request& request, Communicator& communicator) {
  std::unique_ptr<Settings> settings;
  together(communicator, [&] { settings = std::make_unique<Settings>(request.files, request.assignments); });
  return std::move(*settings);
}

Setup::Setup(const Request& request, Settings its_settings, std::optional<Hardware> claimed, const Seat& seat)
    : settings(std::move(its_settings)),
      hardware_file(read_hardware_key(settings, request)),
      hardware(claimed ? std::move(*claimed) : planned_hardware(settings, installed_cuda(), hardware_file)),
      figures(hardware_file ? *hardware_file : nearest_hardware(hardware.gpu)),
      description(read_model(settings, request)) {
  const Model& model = description.model;
  freedom = read_freedom(settings, model.block_count());
  Strategy strategy = read_strategy(settings, seat.ranks, model.block_count(), hardware, freedom.value_or(Freedom{}));
  // The bits depend on the micro-batch size, so it must not follow the ranks or the memory. It stays at 1.
  if (freedom && strategy.reproducible) freedom->micro_batch = false;
  output_dir = settings.get("output_dir", ("runs" / Path(request.files.front()).stem()).string());
  Console silent(false);
  Progress progress(seat.console != nullptr ? *seat.console : silent, /*steps=*/0, /*logging_steps=*/1);
  data =
      request.workload != nullptr
          ? own_data(settings, *request.workload, request.command)
          : open_data(settings, description, request.command, output_dir,
                      {.threads = seat.host_cores, .on_progress = std::bind_front(&Progress::tokenizing, &progress)});
  progress.finish();
  strategy.sequence_length = data.sequence_length;
  if (strategy.micro_batch_tokens() > INT32_MAX) {
    refuse(
        "{}: a micro-batch of {} rows x {} tokens is above the limit of {} tokens. Lower "
        "train_micro_batch_size_per_gpu.",
        settings.origin("train_micro_batch_size_per_gpu"), strategy.micro_batch, data.sequence_length, INT32_MAX);
  }

  Machine& machine = figures.machine;
  if (seat.neighbours > 0) machine.ranks_per_host = seat.neighbours;
  if (!hardware_file && (seat.neighbours > 0 || !machine.is_gpu)) machine.cores = seat.host_cores;
  const int planned_cores = std::max(1, machine.cores / std::min(seat.ranks, machine.ranks_per_host));
  threads = settings.get("threads", seat.neighbours > 0 ? seat.cores : planned_cores);
  if (machine.is_gpu != hardware.gpu.has_value() || !machine.flops_per_s.contains(strategy.type)) {
    settings.reject("hardware", fmt::format("{} has no figures for {} on {}.", figures.name, name_of(strategy.type),
                                            hardware.describe()));
  }
  if (strategy.tf32 && figures.tf32_flops_per_s) machine.flops_per_s[DType::fp32] = *figures.tf32_flops_per_s;
  stall_timeout = read_stall_timeout(settings);
  const Task task = request.command == Command::eval || request.plans_evaluation ? Task::evaluate : Task::train;
  job = std::make_unique<const Job>(model, strategy, Setting{task, seat.rank, seat.ranks, workspace_bytes(strategy)});

  begin_at({});
  limits = {.device = settings.find<int64_t>("memory_limit"), .host = settings.find<int64_t>("host_memory_limit")};
  logging_steps = settings.get<int64_t>("logging_steps", 10);
  saving = read_saving(settings);
  if (task == Task::train) monitors = read_monitor_folders(settings);
  const Json resume = settings.get<Json>("resume_from_checkpoint", true);
  may_resume = resume != false;
  if (resume.is_string()) resume_from = resume.get<std::string>();
  resume_with_changes = settings.get("resume_with_changes", false);
  if (const auto name = settings.find<std::string>("save_dtype")) save_type = type_named(*name);
  shard_bytes = settings.find<int64_t>("max_shard_size").value_or(usual_shard_bytes);
  keys_without_effect = settings.keys_without_effect();
}

int64_t Setup::workspace_bytes(const Strategy& strategy) const {
  return hardware.workspace_bytes(kernel_needs(description.model, strategy), threads);
}

Deployment Setup::deployment() const { return {figures.machine, job->strategy.type, job->ranks, threads}; }

std::optional<double> Setup::predicted_step() const {
  return hardware_file || freedom ? std::optional(predict_step(*job, deployment())) : std::nullopt;
}

void Setup::adopt(const Strategy& strategy) {
  job = std::make_unique<const Job>(description.model, strategy,
                                    Setting{job->task, job->rank, job->ranks, workspace_bytes(strategy)});
  resolve_strategy(settings, strategy);
}

void Setup::begin_at(const TrainingState& state) {
  const int64_t batch_size = job->batch_size();
  run_samples =
      read_run_length(settings, batch_size, data.train ? std::optional(data.train->count()) : std::nullopt, state);
  if (run_samples) steps = state.step + divide_up(*run_samples - state.samples, batch_size);
  training = read_training(settings, job->strategy.type, steps, data.has_eval);
}

}  // namespace shardwise
