#include "launch/inputs/open_model.h"

#include <fnmatch.h>

#include <algorithm>

#include "data/files/cache_folder.h"
#include "launch/inputs/model_backend.h"
#include "launch/inputs/task_config.h"
#include "launch/inputs/text_tools.h"
#include "models/bridge/bridged_model.h"
#include "models/hf/text_files.h"
#include "models/tuning/tuned_weights.h"
#include "models/unit_graph.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The rows that the token tables need: for the tokens that the run adds, or as an adapter has saved them.
int64_t needed_vocabulary(const Settings& settings, const ModelSource& source, const ModelDescription& description,
                          Hub& hub) {
  int64_t needed =
      source.adapter && source.adapter->table_rows > 0 ? source.adapter->table_rows : description.vocabulary;
  if (settings.data.add_special_tokens.has_value() || settings.data.eos_token.has_value())
    needed = std::max(needed, TextTools(settings, description, hub).loaded_tokenizer()->size());
  return needed;
}

// The rows of new tokens start alike, or as padding that was never trained, so frozen tables could not tell them apart.
void check_new_tokens_are_trained(const Settings& settings, const OpenModel& model, Hub& hub) {
  const DataSettings& data = settings.data;
  const Entry& cause = data.add_special_tokens.has_value() ? data.add_special_tokens.entry()
                       : data.eos_token.has_value()        ? data.eos_token.entry()
                                                           : data.tokenizer.entry();
  if (!cause.is_stated() || model.description.finds_answers()) return;
  const Model& tuned = model.tuned;
  const Parameter& embedding = tuned.parameters[token_table];
  const Parameter& last = tuned.parameters[tuned.units.back()->traits().parameters.back()];
  if ((!embedding.frozen && !last.frozen) || TextTools(settings, model.description, hub).count_new_tokens() == 0)
    return;
  const auto module_of = [](std::string name) {
    name.erase(name.rfind('.'));
    return name.substr(name.rfind('.') + 1);
  };
  std::string advice = "Take it out of `freeze`.";
  if (model.tuning.adapter)
    advice = fmt::format(R"(Set lora.modules_to_save to ["{}"{}].)", module_of(embedding.name),
                         model.description.has_scores() ? "" : R"(, "lm_head")");
  if (model.source.adapter) advice = "Merge the adapter with `shardwise export --merge`, and train a new one on that.";
  cause.reject(fmt::format("the new tokens' rows in {} would not be trained. {}",
                           (embedding.frozen ? embedding : last).name, advice));
}

ModelDescription describe_source(const Settings& settings, const ModelSource& source, const RunRequest& request,
                                 Hub& hub, const std::vector<std::string>& labels) {
  const auto [workload, bridge] = request.caller;
  const bool in_trained = source.trained && (!source.base || has_tokenizer(*source.trained));
  const std::optional<Path>& folder = in_trained ? source.trained : source.base;
  if (const Setting<std::string>& task = settings.task.name;
      task.has_value() && (workload != nullptr || request.command == Command::session))
    task.reject("the program brings its own loss.");
  if (workload != nullptr) {
    ModelDescription own = describe_own_model(workload->name, workload->model, folder);
    own.model.drops = own.model.drops && !*settings.task.disable_dropout;
    return own;
  }
  if (request.command == Command::session) return describe_bridged_module(bridge->build({}));
  ModelOverrides overrides = settings.model.overrides();
  if (!source.config && overrides.empty())
    settings.model.from.reject("a config needs a model: a Hugging Face folder there, or the sizes of a fresh one.");
  const StatedTask task = read_task(settings, source, overrides, labels);
  const DescribeModel describe = choose_backend(settings, source, bridge, hub, task);
  ModelDescription description = describe(overrides);
  description.folder = folder;
  const int64_t needed = needed_vocabulary(settings, source, description, hub);
  const bool is_resized = needed != description.vocabulary;
  if (is_resized) {
    const std::string& origin = settings.data.add_special_tokens.origin();
    if (description.config.contains("text_config")) {  // The model also reads images or sound.
      ModelOverride& section = overrides["text_config"];
      section = {overlaid_section(section.value, {{"vocab_size", needed}}), origin};
    } else {
      overrides["vocab_size"] = {needed, origin};
    }
    description = describe(overrides);
    description.folder = folder;
  }
  // What has been trained may have other tokens than its base.
  description.may_grow = is_resized || (source.trained && source.config != source.base.value_or("") / "config.json");
  description.data_decides_labels = task.data_decides_labels;
  description.replaces_task_head =
      task.replaces_stored_head || (task.has_scores() && source.adapter && source.adapter->classes > 0);
  try {
    return for_task(std::move(description), task);
  } catch (const InputError& error) {
    refuse("{}: task is {}, but {}", settings.task.name.origin(), task.name, error.what());
  }
}

void check_all_weights_are_used(const Settings& settings, const OpenModel& model) {
  std::vector<std::string> unused = model.base->unused();
  std::erase_if(unused, [&](const std::string& name) {
    return std::ranges::any_of(*settings.model.ignore_weights, [&](const std::string& pattern) {
      return ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
    });
  });
  if (unused.empty()) return;
  const bool has_few = unused.size() <= 4;
  refuse(
      "{}: {} {} that this model has no use for, such as {}.\nTo go on without {}, set model.ignore_weights (or "
      "--ignore-weights) to {}.",
      model.source.base.value_or("").string(),
      std::ranges::any_of(unused, is_of_classifier)
          ? "holds a classifier, which is for the tasks classification and reward. It has"
          : "has",
      counted(std::ssize(unused), "tensor"), unused.front(), unused.size() == 1 ? "it" : "them",
      has_few ? json_text(unused) : R"(patterns for their names, or to ["*"])");
}

std::string hash_of_base(const StoredWeights& base, const Path& cache) {
  Hash hash;
  for (const SteadyFile& file : base.files()) hash.add(content_hash(file, cache));
  return hash.digest();
}

// An adapter may be meant for a related base. A checkpoint is of one run.
void check_base(const Settings& settings, OpenModel& model, const BaseNote& note) {
  const ModelSource& source = model.source;
  if (note.hash == model.base_hash) return;
  const std::string text =
      fmt::format("{} was trained on {}, and the weights in {} are not those", source.trained.value_or("").string(),
                  note.name.empty() ? "fresh weights" : note.name, source.base.value_or("a fresh model").string());
  if (*settings.model.allow_other_base && !source.checkpoint) return model.warnings.push_back(text + ".");
  refuse("{}.\nName the base that it was trained on with model.base, or with --base.{}", text,
         source.checkpoint
             ? ""
             : " To apply the adapter to this one, set model.allow_other_base, or pass --allow-other-base.");
}

TensorSources checkpoint_tensors(const Checkpoint& checkpoint, const OpenModel& model) {
  std::vector<Parameter> wanted = tensors_of((model.source.adapter ? model.tuned : model.description.model).parameters);
  if (model.source.note)
    std::erase_if(wanted, [&](const Parameter& one) { return model.tuning.frozen.contains(one.name); });
  return by_tensor(wanted, checkpoint.master_weights(wanted));
}

}  // namespace

TensorSources OpenModel::tensors(uint64_t seed, int threads) const {
  return tensors_of_parts(base.get(), trained, seed, threads);
}

TensorSources OpenModel::tensors_of_parts(const StoredWeights* its_base, TensorSources of_adapter, uint64_t seed,
                                          int threads) const {
  const Model& plain = description.model;
  const uint64_t base_seed = base_note(seed).seed;
  const WeightSource fresh =
      description.bridged ? bridged_fresh_weights(description, base_seed) : fresh_weights(plain, base_seed, threads);
  TensorSources of_base = by_tensor(plain.parameters, its_base != nullptr ? its_base->source(fresh) : fresh);
  if (!source.adapter) {
    // These are a plain model's, so a head that is untied only now starts from them.
    of_adapter.merge(of_base);
    of_base = std::exchange(of_adapter, {});
  }
  return with_adapters(plain, tuning, std::move(of_base), std::move(of_adapter), seed);
}

StartingWeights OpenModel::starting_weights(uint64_t seed, int threads, TensorSources resumed) const {
  resumed.merge(tensors(seed, threads));
  StartingWeights weights{tuned_weights(description.model, tuned, std::move(resumed))};
  if (!base || base->packed().empty()) return weights;
  weights.packed = [this](int index, int64_t first, std::span<Nf4Block> blocks) {
    const Parameter& parameter = tuned.parameters[index];
    const int64_t count = std::min(std::ssize(blocks) * Nf4Block::elements, parameter.elements() - first);
    for_parts(parameter, first, count, [&](const PartRun& run) {
      base->read_blocks(parameter.tensor_name(run.part), run.first, run.count, blocks.subspan(nf4_blocks(run.offset)));
    });
  };
  return weights;
}

Model OpenModel::merged_model() const {
  return shardwise::tuned(description.model, {.unties_head = tuning.unties_head});
}

TensorSources OpenModel::merged_tensors(uint64_t seed) const {
  return merged_weights(description.model, tuning, tensors(seed), /*already_rounded=*/base && !base->packed().empty());
}

Parameter OpenModel::as_in_base(const Parameter& tensor) const {
  Parameter form = base ? base->stored_as(tensor) : tensor;
  if (!form.parts.empty()) return form;
  form.shape = tensor.shape;
  if (tensor.name == head_table_name && !description.stored_head_name.empty()) form.name = description.stored_head_name;
  return form;
}

bool OpenModel::needs_base_for_export() const {
  return has_frozen_tensors() || description.bridged || (base && base->is_needed_for_export());
}

std::string OpenModel::exported_name(const std::string& tensor) const {
  return tuning.adapter ? adapter_names.at(tensor) : as_in_base({tensor}).name;
}

BaseNote OpenModel::base_note(uint64_t seed) const {
  return {.name = source.base_name,
          .folder = source.base ? weakly_canonical(absolute(*source.base)).string() : "",
          .hash = base_hash,
          .seed = source.note ? source.note->seed : seed,
          .freeze = tuning.freeze,
          .nf4 = !tuning.quantized.empty(),
          .revision = base_revision,
          .is_bridged = description.bridged != nullptr};
}

OpenModel open_model(const Settings& settings, const RunRequest& request, Mode mode, Hub& hub, int rank, int ranks,
                     const std::vector<std::string>& labels) {
  const bool reads_weights = request.command != Command::plan && request.command != Command::bench;
  OpenModel model{.source = locate_model(settings, reads_weights ? Needs::weights : Needs::config, mode, hub)};
  const ModelSource& source = model.source;
  if (hub.revisions().contains(source.base_name)) model.base_revision = hub.revisions().at(source.base_name);
  if (request.command == Command::train && source.checkpoint && !source.adapter) {
    refuse(
        "{}: is a checkpoint. `shardwise export` makes a model's folder of it, and resume_from_checkpoint goes on "
        "with its run.",
        source.checkpoint->folder().string());
  }
  model.description = describe_source(settings, source, request, hub, labels);
  if (source.base && reads_weights) model.base = std::make_unique<StoredWeights>(*source.base, model.description);
  // A fresh pooler is trained and saved as a fresh head is.
  if (model.base && model.base->lacks_pooler())
    std::ranges::copy(model.description.pooler, std::back_inserter(model.description.task_head));
  model.tuning = read_tuning(settings, model.description, source, model.base.get(), mode);
  if (!model.description.model.drops) model.tuning.lora.dropout = 0;
  model.tuned = tuned(model.description.model, model.tuning);
  if (model.tuning.adapter) model.adapter_names = peft_names(model.tuned);
  if (mode == Mode::train && request.caller.workload == nullptr && request.command != Command::session)
    check_new_tokens_are_trained(settings, model, hub);
  if (!reads_weights) return model;

  // The run that has trained an adapter or a checkpoint has settled this already.
  if (model.base && !source.note) check_all_weights_are_used(settings, model);
  if (source.checkpoint) {
    source.checkpoint->verify(rank, ranks);
    model.trained = checkpoint_tensors(*source.checkpoint, model);
  } else if (source.trained) {
    model.trained = open_adapter_weights(*source.trained, model.tuned);
  }
  const bool caches_scores = has_task(model.tuned, dpo_task);
  if (model.base && (source.note || mode == Mode::train || model.description.bridged || caches_scores)) {
    model.base_hash = hash_of_base(*model.base, settings.data.cache_dir.value_or(""));
  }
  if (source.note) check_base(settings, model, *source.note);
  return model;
}

OpenModel open_saved_model(const Path& folder, const std::string& flag, const SavedModelOptions& saved,
                           const Caller& caller) {
  // A folder may be called "auto".
  Json values = {
      {"model",
       {{"from", (folder == "auto" ? "." / folder : folder).string()}, {"allow_other_base", saved.allows_other_base}}}};
  if (!saved.base.empty()) values["model"]["base"] = saved.base;
  if (!saved.ignore_weights.empty()) values["model"]["ignore_weights"] = saved.ignore_weights;
  if (saved.trusts_remote_code) values["model"]["trust_remote_code"] = true;
  if (saved.is_built_in) values["model"]["backend"] = "native";
  if (!saved.quantization.empty()) values["quantization"] = saved.quantization;
  Hub hub;
  OpenModel model =
      open_model(Settings(std::vector<Source>{{flag, values}}), {Command::eval, caller}, Mode::evaluate, hub);
  if (!saved.base.empty() && !model.source.uses_stated_base)
    refuse("--base is for an adapter, or for the checkpoint of a run with frozen tensors, and {} is neither.",
           folder.string());
  return model;
}

}  // namespace shardwise
