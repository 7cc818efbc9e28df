#include "launch/setup.h"

#include "launch/back_end.h"
#include "launch/progress.h"
#include "launch/strategy_config.h"
#include "launch/training_config.h"
#include "models/folder.h"
#include "models/hub.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

ModelDescription read_model(Settings& settings, bool with_weights) {
  if (!settings.has_section("model")) {
    settings.reject("model.from", "a config needs a model: a Hugging Face folder there, or the sizes of a fresh one.");
  }
  std::optional<Path> folder;
  if (const auto from = settings.find<std::string>("model.from")) {
    folder = fetch_model_folder(*from, with_weights);
    if (!folder) settings.reject("model.from", missing_model_advice(*from));
  }
  ModelDescription description = describe_model(folder, settings.model_overrides());
  if (!folder) settings.resolve("model", description.config);
  return description;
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
      hardware(claimed ? std::move(*claimed) : planned_hardware(settings, installed_cuda())),
      description(read_model(settings, request.command != Command::plan)) {
  const Model& model = description.model;
  Strategy strategy = read_strategy(settings, seat.ranks, model.block_count(), hardware);
  output_dir = settings.get("output_dir", ("runs" / Path(request.files.front()).stem()).string());
  Console silent(false);
  Progress progress(seat.console != nullptr ? *seat.console : silent, /*steps=*/0, /*logging_steps=*/1);
  data = open_data(settings, description, request.command, output_dir,
                   {.threads = seat.host_cores, .on_progress = std::bind_front(&Progress::tokenizing, &progress)});
  progress.finish();
  strategy.sequence_length = data.sequence_length;
  if (strategy.micro_batch_tokens() > INT32_MAX) {
    refuse(
        "{}: a micro-batch of {} rows x {} tokens is above the limit of {} tokens. Lower "
        "train_micro_batch_size_per_gpu.",
        settings.origin("train_micro_batch_size_per_gpu"), strategy.micro_batch, data.sequence_length, INT32_MAX);
  }

  threads = settings.get("threads", seat.cores);
  stall_timeout = read_stall_timeout(settings);
  const Task task = request.command == Command::eval || request.plans_evaluation ? Task::evaluate : Task::train;
  const int64_t workspace = hardware.workspace_bytes(kernel_needs(model, strategy), threads);
  job = std::make_unique<const Job>(model, strategy, Setting{task, seat.rank, seat.ranks, workspace});

  begin_at({});
  limits = {.device = settings.find<int64_t>("memory_limit"), .host = settings.find<int64_t>("host_memory_limit")};
  logging_steps = settings.get<int64_t>("logging_steps", 10);
  saving = read_saving(settings);
  const Json resume = settings.get<Json>("resume_from_checkpoint", true);
  may_resume = resume != false;
  if (resume.is_string()) resume_from = resume.get<std::string>();
  resume_with_changes = settings.get("resume_with_changes", false);
  if (const auto name = settings.find<std::string>("save_dtype")) save_type = type_named(*name);
  shard_bytes = settings.find<int64_t>("max_shard_size").value_or(usual_shard_bytes);
  settings.get<Json>("strategy", "manual");  // the one value that the table of keys lets through
  keys_without_effect = settings.keys_without_effect();
}

void Setup::begin_at(const TrainingState& state) {
  const int64_t batch_size = job->batch_size();
  run_samples =
      read_run_length(settings, batch_size, data.train ? std::optional(data.train->count()) : std::nullopt, state);
  if (run_samples) steps = state.step + divide_up(*run_samples - state.samples, batch_size);
  training = read_training(settings, job->strategy.type, steps, data.has_eval);
}

}  // namespace shardwise
