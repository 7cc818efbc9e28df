#include "launch/spec/run_spec.h"

#include <algorithm>

#include "data/files/cache_folder.h"
#include "launch/inputs/data_sources.h"
#include "launch/inputs/peft_checks.h"
#include "launch/spec/offload_config.h"
#include "launch/spec/optimizer_config.h"
#include "launch/spec/sharing_config.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

void check_strategy(const Settings& settings, const Strategy& strategy, const Platform& platform) {
  if (strategy.micro_batch_tokens() > INT32_MAX) {
    refuse(
        "{}: a micro-batch of {} rows x {} tokens is above the limit of {} tokens. Lower "
        "train_micro_batch_size_per_gpu.",
        settings.batch.micro.origin(), strategy.batch.micro_batch, strategy.batch.sequence_length, INT32_MAX);
  }
  const Machine& machine = platform.figures.machine;
  if (machine.is_gpu != platform.hardware.gpu.has_value() || !machine.flops_per_s.contains(strategy.precision.type)) {
    settings.machine.hardware.reject(fmt::format("{} has no figures for {} on {}.", platform.figures.name,
                                                 name_of(strategy.precision.type), platform.hardware.describe()));
  }
}

AttentionKernel read_attention_kernel(const Settings& settings, const Model& model, Mode mode, DType type,
                                      const Hardware& hardware) {
  const Setting<std::string>& kernel = settings.strategy.attention_kernel;
  if (*kernel == "own") return AttentionKernel::own;
  const auto reject = [&](const std::string& cause) { kernel.reject(cause + R"( Set it to "own".)"); };
  if (!hardware.gpu) reject("cuDNN needs a GPU, and this run is on the CPU.");
  const int64_t head_size = model.largest_attention().head_size;
  if (head_size == 0) reject("the model has no attention that shardwise itself runs.");
  if (type == DType::fp32) reject("cuDNN's attention needs bf16 or fp16.");
  if (head_size % 8 != 0) reject(fmt::format("cuDNN needs a head size that is a multiple of 8, not {}.", head_size));
  if (mode == Mode::train && std::ranges::any_of(model.attention_kinds(), &AttentionKind::has_dropout))
    reject("the model's attention has a dropout, and cuDNN's masks are not those that the seed gives.");
  return AttentionKernel::cudnn;
}

std::string digest_of(const std::vector<Parameter>& parameters, const WeightSource& source, Coverage coverage) {
  Hash hash;
  const auto add = [&](int /*parameter*/, int64_t /*first*/, std::span<const float> values) {
    hash.add({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  };
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const int64_t elements = parameters[index].elements();
    read_in_runs(source, index, coverage == Coverage::whole ? elements : std::min<int64_t>(256, elements), add);
  }
  return hash.digest();
}

std::string digest_of_folder(const Path& folder, const Path& cache) {
  std::set<Path> files;
  for (const Path& file : std::filesystem::directory_iterator(folder)) {
    if (file.extension() == ".safetensors") files.insert(file);
  }
  Hash hash;
  for (const Path& file : files) hash.add(content_hash(SteadyFile(file), cache));
  return hash.digest();
}

// The settings of `bench`, or those with the defaults that a resumed run began with.
Settings settings_for(const RunRequest& request, const Settings& given, const EarlierRun& earlier) {
  std::vector<Source> sources = given.sources;
  if (request.command == Command::bench) {
    for (const std::string key : keys_that_bench_leaves_out) sources.push_back(parse_assignment(key + "=null"));
    sources.push_back({command_line_origin, {{"data", {{"train", random_data_name}}}, {"save_in_background", false}}});
    if (!request.hardware.empty()) sources.push_back({"--hardware", {{"hardware", request.hardware}}});
  }
  return Settings(std::move(sources), earlier.notes.kept_defaults);
}

// A trained model's own weights would give every pair a reward of 0.
std::optional<Path> locate_reference(const Settings& settings, const OpenModel& model, Command command, Hub& hub) {
  if (!has_task(model.tuned, dpo_task) || command == Command::plan || command == Command::bench) return std::nullopt;
  const bool evaluates_later_adapter = model.source.adapter && !model.source.uses_lora_from && command == Command::eval;
  const Setting<std::string>& named =
      settings.task.reference.has_value() || !evaluates_later_adapter ? settings.task.reference : settings.tuning.from;
  if (!named.has_value()) {
    if (command == Command::eval && !(model.source.trained && model.source.base))
      named.reject("an evaluation of DPO needs it: the model that the training started from.");
    return std::nullopt;
  }
  std::optional<Path> folder = hub.fetch(*named, Needs::weights);
  if (!folder) named.reject(missing_model_advice(*named));
  if (is_peft_folder(*folder) && !model.tuning.adapter)
    named.reject("that is an adapter, and this run has none. Merge it with `shardwise export --merge`.");
  return folder;
}

// An adapter stays in fp32 under TRL's `dtype`, which is the type of the base.
bool states_save_type(const Settings& settings, const OpenModel& model) {
  const Setting<std::string>& type = settings.saving.dtype;
  return type.is_stated() && (!model.tuning.adapter || type.entry().spelling == type.key());
}

void set_padding_token(Json& config, int64_t token) {
  (config.contains("text_config") ? config["text_config"] : config)["pad_token_id"] = token;
}

// PyTorch has nothing like TF32 on a CPU.
Strategy for_pytorch(Strategy strategy, const Hardware& hardware) {
  if (!hardware.gpu) strategy.precision.tf32 = strategy.multiplies_nf4 = false;
  return strategy;
}

}  // namespace

std::unique_ptr<const Job> RunSpec::job_with(const Strategy& strategy) const {
  const JobContext context{mode == Mode::train ? optimizer : nullptr, platform.rank, platform.ranks,
                           platform.workspace_bytes(model.tuned, strategy), platform.hosts};
  return std::make_unique<Job>(model.tuned, strategy, context);
}

void RunSpec::settle(const Strategy& strategy, std::string its_explanation) {
  job = job_with(strategy);
  explanation = std::move(its_explanation);
  start_at(start);
}

void RunSpec::start_at(const TrainingState& state) {
  training = read_training(settings, data, model.tuned, job->strategy.precision.type, job->batch_size(), state);
  start = state;
  resolved = resolve_config(*this);
}

std::optional<double> RunSpec::predicted_step() const {
  if (!platform.figures_are_stated && !search_space) return std::nullopt;
  return predict_step(*job, platform.deployment(job->strategy));
}

Digests RunSpec::digests_of(Coverage coverage) const {
  std::vector<Parameter> trained = tensors_of(model.tuned.parameters);
  std::erase_if(trained, [&](const Parameter& tensor) { return !model.trained.contains(tensor.name); });
  // An evaluation only compares its ranks with each other, for which a sample of the weights is enough.
  const Coverage of_weights = mode == Mode::train ? coverage : Coverage::sampled;
  const bool samples_base = model.base && !model.description.bridged && of_weights == Coverage::sampled;
  return {samples_base ? digest_of(model.base->parameters(), model.base->source(), of_weights) : model.base_hash,
          trained.empty() ? "" : digest_of(trained, by_parameter(trained, model.trained), of_weights),
          data.train ? data.train->fingerprint(coverage) : "", data.eval ? data.eval->fingerprint(coverage) : "",
          reference ? digest_of_folder(*reference, settings.data.cache_dir.value_or("")) : ""};
}

std::unique_ptr<RunSpec> read_run(const Settings& given, const RunRequest& request,
                                  const std::optional<Hardware>& claimed, const RankInfo& info,
                                  const TokenizingProgress& on_progress) {
  const Command command = request.command;
  EarlierRun earlier =
      command == Command::bench || command == Command::session ? EarlierRun{} : find_earlier_run(given);
  const Settings settings = settings_for(request, given, earlier);
  const Mode mode = command == Command::eval || request.plans_evaluation ? Mode::evaluate : Mode::train;
  Platform platform = read_platform(settings, claimed, request.hardware, info);
  // The other ranks come after rank 0, and find what it has fetched.
  const bool is_new_run = (command == Command::train || command == Command::eval) && !earlier.exists;
  Hub hub(/*asks_for_latest=*/is_new_run && info.rank == 0, earlier.notes.revisions);
  OpenModel model = open_model(settings, request, mode, hub, info.rank, info.ranks);
  const ModelDescription& description = model.description;
  const int blocks = description.model.block_count();
  std::optional<SearchSpace> search_space = read_search_space(settings, blocks);
  Strategy strategy =
      read_strategy(settings, info.ranks, blocks, platform.hardware, search_space.value_or(SearchSpace{}));
  if (description.bridged) strategy = for_pytorch(strategy, platform.hardware);
  strategy.attention_kernel =
      read_attention_kernel(settings, model.tuned, mode, strategy.precision.type, platform.hardware);
  std::optional<Path> nvme_path = read_nvme_path(settings.strategy, strategy);
  if (search_space) search_space = narrowed(*search_space, strategy, description, nvme_path.has_value());
  strategy.save_in_background = mode == Mode::train && settings.saving.in_background.value_or(false);

  const bool may_pack = strategy.packs() || (search_space && search_space->micro_batch);
  const bool may_share = may_share_prefixes(settings, model, mode);
  Data data =
      open_data(settings, {command, description, earlier, hub, info.host_cores, on_progress, may_pack || may_share},
                request.caller.workload);
  if (!data.labels.empty() && data.labels != description.labels)
    model = open_model(settings, request, mode, hub, info.rank, info.ranks, data.labels);
  if (data.padding) set_padding_token(model.description.config, *data.padding);
  if (mode == Mode::train && command != Command::bench && data.text) check_peft_loads_it(settings, model, *data.text);
  strategy = fitted_to_rows(
      strategy, settings,
      may_pack || data.rows_per_sample > 1 || data.bin_tokens > 0 ? data.longest_sample() : data.sequence_length,
      data.shown_set() != nullptr ? data.shown_set()->lengths() : RowLengths{}, info.ranks);
  if (may_share)
    strategy =
        with_sharing(strategy, settings, data, model.tuned, info.ranks, search_space && search_space->micro_batch);
  check_strategy(settings, strategy, platform);
  const TrainingSpec training =
      read_training(settings, data, model.tuned, strategy.precision.type, strategy.batch_size(info.ranks), {});
  if (command == Command::train && !earlier.exists) check_learning_rate_rises(settings, training);
  OutputOptions output = read_output_options(settings, mode, training.steps);
  output.states_save_type = states_save_type(settings, model);
  const DType usual_type = model.tuning.adapter ? DType::fp32 : strategy.precision.master_type;
  output.save_type = output.states_save_type ? type_named(*settings.saving.dtype) : usual_type;

  std::shared_ptr<const Optimizer> optimizer =
      mode == Mode::train ? read_optimizer(settings, request.caller.workload, model.tuned) : nullptr;
  std::optional<Path> reference = locate_reference(settings, model, command, hub);
  const MachineSettings& machine = settings.machine;
  auto spec = std::make_unique<RunSpec>(RunSpec{.settings = settings,
                                                .command = command,
                                                .workload = request.caller.workload,
                                                .mode = mode,
                                                .platform = std::move(platform),
                                                .model = std::move(model),
                                                .data = std::move(data),
                                                .earlier = std::move(earlier),
                                                .reference = std::move(reference),
                                                .revisions = hub.revisions(),
                                                .optimizer = std::move(optimizer),
                                                .stated_strategy = strategy,
                                                .search_space = std::move(search_space),
                                                .limits = {.device = machine.memory_limit.find(),
                                                           .host = machine.host_memory_limit.find(),
                                                           .disk = machine.disk_limit.find()},
                                                .nvme_path = std::move(nvme_path),
                                                .output = std::move(output)});
  if (command != Command::plan) spec->digests = spec->digests_of(Coverage::whole);
  spec->settle(strategy);
  return spec;
}

std::unique_ptr<RunSpec> read_planned_run(const Settings& settings, const RunRequest& request, int rank, int ranks,
                                          int cores) {
  return read_run(settings, request, std::nullopt, {rank, ranks, std::max(1, cores / ranks), cores});
}

}  // namespace shardwise
