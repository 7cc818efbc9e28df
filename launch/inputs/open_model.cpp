#include "launch/inputs/open_model.h"

#include <algorithm>

#include "data/files/cache.h"
#include "launch/inputs/text_tools.h"
#include "models/families/table.h"
#include "models/hf/text_files.h"
#include "models/tuning/tuned_weights.h"
#include "models/unit_graph.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

int64_t vocabulary_with_added_tokens(Config& config, const ModelDescription& description) {
  if (!config.peek<Json>("data.add_special_tokens")) return 0;
  const TextTools text(config, description);
  return text.loaded_tokenizer() != nullptr ? text.loaded_tokenizer()->size() : 0;
}

// Every new token starts with the same row, so frozen tables could not tell them apart.
void check_new_tokens_are_trained(const Config& config, const OpenModel& model) {
  const Model& tuned = model.tuned;
  const Parameter& embedding = tuned.parameters[token_table];
  const Parameter& last = tuned.parameters[tuned.units.back()->traits().parameters.back()];
  if (!embedding.frozen && !last.frozen) return;
  const auto module_of = [](std::string name) {
    name.erase(name.rfind('.'));
    return name.substr(name.rfind('.') + 1);
  };
  config.reject(
      "data.add_special_tokens",
      fmt::format("the new tokens' rows in {} would not be trained. {}", (embedding.frozen ? embedding : last).name,
                  model.tuning.adapter
                      ? fmt::format(R"(Set lora.modules_to_save to ["{}", "lm_head"].)", module_of(embedding.name))
                      : "Take it out of `freeze`."));
}

ModelDescription describe_source(Config& config, const ModelSource& source, const Workload* workload) {
  const bool in_trained = source.trained && (!source.base || has_tokenizer(*source.trained));
  const std::optional<Path>& folder = in_trained ? source.trained : source.base;
  if (workload != nullptr) return describe_own_model(workload->name, workload->model, folder);
  if (!source.config && !config.has_section("model"))
    config.reject("model.from", "a config needs a model: a Hugging Face folder there, or the sizes of a fresh one.");
  ModelOverrides overrides = config.model_overrides();
  ModelDescription description = describe_model(source.config, overrides);
  description.folder = folder;
  const int64_t needed = vocabulary_with_added_tokens(config, description);
  const bool grows = needed > description.vocabulary;
  if (grows) {
    overrides["vocab_size"] = {needed, config.origin("data.add_special_tokens")};
    description = describe_model(source.config, overrides);
    description.folder = folder;
  }
  // What has been trained may have more tokens than its base.
  description.may_grow = grows || (source.trained && source.config != source.base.value_or("") / "config.json");
  if (!source.config) config.resolve("model", description.config);
  return description;
}

std::map<std::string, std::string> names_in(const StoredWeights& base, const Model& plain) {
  const std::vector<Parameter> own = tensors_of(plain.parameters);
  const std::vector<Parameter> stored = tensors_of(base.parameters());
  std::map<std::string, std::string> names;
  for (size_t index = 0; index < own.size(); ++index) names[own[index].name] = stored[index].name;
  return names;
}

std::string hash_of_base(const StoredWeights& base, const Path& cache) {
  Hash hash;
  for (const SteadyFile& file : base.files()) hash.add(content_hash(file, cache));
  return hash.digest();
}

// An adapter may be meant for a related base, if the user names that. A checkpoint is of one run.
void check_base(OpenModel& model, const BaseNote& note) {
  const ModelSource& source = model.source;
  if (note.hash == model.base_hash) return;
  const std::string text =
      fmt::format("{} was trained on {}, and the weights in {} are not those", source.trained.value_or("").string(),
                  note.name.empty() ? "fresh weights" : note.name, source.base.value_or("a fresh model").string());
  if (source.base_is_stated && !source.checkpoint) return model.warnings.push_back(text + ".");
  refuse("{}.\nName the base that it was trained on with model.base, or with --base.", text);
}

TensorSources checkpoint_tensors(const Checkpoint& checkpoint, const OpenModel& model) {
  std::vector<Parameter> wanted = tensors_of((model.source.adapter ? model.tuned : model.description.model).parameters);
  if (model.source.note)
    std::erase_if(wanted, [&](const Parameter& one) { return model.tuning.frozen.contains(one.name); });
  return by_tensor(wanted, checkpoint.source(wanted, {master_state}).at(master_state));
}

}  // namespace

TensorSources OpenModel::tensors(uint64_t seed, int threads) const {
  const Model& plain = description.model;
  const WeightSource fresh = fresh_weights(plain, base_note(seed).seed, threads);
  TensorSources of_base = by_tensor(plain.parameters, base ? base->source(fresh) : fresh);
  TensorSources of_adapter = trained;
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
      base->packed()
          .at(parameter.tensor_name(run.part))
          .read_blocks(run.first, blocks.subspan(nf4_blocks(run.offset), nf4_blocks(run.count)));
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

std::string OpenModel::name_in_base(const std::string& tensor) const {
  if (tensor == head_table_name && !description.stored_head_name.empty()) return description.stored_head_name;
  return base_names.contains(tensor) ? base_names.at(tensor) : tensor;
}

std::string OpenModel::exported_name(const std::string& tensor) const {
  return tuning.adapter ? peft_name(tensor) : name_in_base(tensor);
}

BaseNote OpenModel::base_note(uint64_t seed) const {
  return {.name = source.base_name,
          .folder = source.base ? weakly_canonical(absolute(*source.base)).string() : "",
          .hash = base_hash,
          .seed = source.note ? source.note->seed : seed,
          .freeze = tuning.freeze,
          .nf4 = !tuning.quantized.empty()};
}

OpenModel open_model(Config& config, const Request& request, Mode mode, int rank, int ranks) {
  const bool reads_weights = request.command != Command::plan && request.command != Command::bench;
  OpenModel model{.source = locate_model(config, reads_weights ? Needs::weights : Needs::config)};
  const ModelSource& source = model.source;
  if (request.command == Command::train && source.checkpoint && !source.adapter) {
    refuse(
        "{}: is a checkpoint. `shardwise export` makes a model's folder of it, and resume_from_checkpoint goes on "
        "with its run.",
        source.checkpoint->folder().string());
  }
  model.description = describe_source(config, source, request.workload);
  if (source.base && reads_weights) model.base = std::make_unique<StoredWeights>(*source.base, model.description);
  model.tuning = read_tuning(config, model.description, source, model.base.get(), mode);
  model.tuned = tuned(model.description.model, model.tuning);
  if (mode == Mode::train && model.description.may_grow && !source.trained) check_new_tokens_are_trained(config, model);
  if (!reads_weights) return model;

  if (source.base && !source.trained && exists(*source.base / adapter_config_name)) {
    model.warnings.push_back(fmt::format(
        "{} holds an adapter beside the model, which is not applied. To apply it, name the folder in lora.from too.",
        source.base->string()));
  }
  if (source.checkpoint) {
    source.checkpoint->verify(rank, ranks);
    model.trained = checkpoint_tensors(*source.checkpoint, model);
  } else if (source.trained) {
    model.trained = open_adapter_weights(*source.trained, model.tuned);
  }
  if (model.base) model.base_names = names_in(*model.base, model.description.model);
  if (model.base && (source.note || (mode == Mode::train && model.has_frozen_tensors()))) {
    const std::optional<std::string> cache = config.find<std::string>("data.cache_dir");
    model.base_hash = hash_of_base(*model.base, cache ? Path(*cache) : default_cache());
  }
  if (source.note) check_base(model, *source.note);
  return model;
}

OpenModel open_saved_model(const Path& folder, const std::string& flag, const Request& request) {
  // A folder may be called "auto".
  Json values = {{"model", {{"from", (folder == "auto" ? "." / folder : folder).string()}}}};
  const SavedModelRequest& saved = request.saved_model;
  if (!saved.base.empty()) values["model"]["base"] = saved.base;
  if (!saved.quantization.empty()) values["quantization"] = saved.quantization;
  Config config = Config::from_values(values, flag);
  OpenModel model = open_model(config, request, Mode::evaluate);
  if (!config.keys_without_effect().empty())
    refuse("--base is for an adapter, or for the checkpoint of a run with frozen tensors, and {} is neither.",
           folder.string());
  return model;
}

}  // namespace shardwise
