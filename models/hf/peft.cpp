#include "models/hf/peft.h"

#include <algorithm>
#include <ranges>

#include "runtime/error.h"
#include "runtime/io/safetensors.h"

namespace shardwise {
namespace {

// PEFT writes every setting that it has, and those that are not in use as null, false or empty.
void refuse_other_settings(const JsonReader& file) {
  for (const auto& item : file.values().items()) {
    const Json& value = item.value();
    const bool is_off = value == false || value.empty();
    if (is_off || file.known_keys().contains(item.key()) || item.key().starts_with('_')) continue;
    file.reject(item.key(), "shardwise does not have this setting of PEFT.");
  }
}

}  // namespace

ValueRule module_names_rule() {
  return rules::list_of(rules::text("it must be a name."), 0, SIZE_MAX, "it must be a list of names of modules.");
}

ValueRule target_modules_rule() {
  return rules::either(rules::text("it must be text."), module_names_rule(),
                       R"(it must be "all-linear", a list of names of modules, or a regular expression.)");
}

AdapterConfig read_adapter_config(const Path& folder) {
  const Path path = folder / adapter_config_name;
  JsonReader file(read_json_object(path), path.string() + ": ");
  file.get("peft_type", rules::exactly("LORA", "shardwise has only LORA."));
  file.get("bias", rules::exactly("none", "shardwise does not train biases beside adapters."), "none");
  const auto task = file.find<std::string>("task_type", rules::choice({"CAUSAL_LM", "QUESTION_ANS", "SEQ_CLS"}));
  // The other ways to start an adapter also change the base's weights.
  file.find<Json>(
      "init_lora_weights",
      rules::either(rules::flag(), rules::choice({"gaussian", "orthogonal"}),
                    "such an adapter needs a base that PEFT has changed. Convert it to plain LoRA in PEFT."));
  const AdapterConfig config{
      .lora = {file.integer("r", 8, 1, largest_lora_rank), file.get("lora_alpha", rules::positive(), 8),
               file.number("lora_dropout", 0, 0, 1), file.flag("use_rslora", false)},
      .target_modules = file.values().value("target_parameters", Json()).empty()
                            ? file.get("target_modules", target_modules_rule())
                            : file.get("target_modules", target_modules_rule(), Json::array()),
      .modules_to_save = file.get("modules_to_save", module_names_rule(), Json::array()),
      .base = file.find<std::string>("base_model_name_or_path", rules::any_text()).value_or(""),
      .target_parameters = file.get("target_parameters", module_names_rule(), Json::array()),
      .has_scores = task == "SEQ_CLS"};
  // PEFT itself sets fan_in_fan_out by the kind of each layer.
  file.allow(
      {"auto_mapping", "fan_in_fan_out", "inference_mode", "megatron_core", "peft_version", "qalora_group_size"});
  refuse_other_settings(file);
  return config;
}

void note_saved_tables(const Path& folder, AdapterConfig& config) {
  const Path path = folder / fmt::format("{}.safetensors", adapter_weights_stem);
  if (!exists(path)) return;
  const std::map<std::string, StoredTensor> stored = open_safetensors(path);
  for (const char* head : {"base_model.model.score.weight", "base_model.model.classifier.weight"}) {
    if (stored.contains(head) && !stored.at(head).shape.empty()) config.classes = stored.at(head).shape.front();
  }
  for (const std::string table : {"embed_tokens", "wte", "embed_in", "word_embeddings", "lm_head", "embed_out"}) {
    for (const auto& [name, tensor] : stored) {
      if (!name.ends_with(fmt::format(".{}.weight", table)) || tensor.shape.size() != 2) continue;
      config.table_rows = tensor.shape.front();
      const auto covers_it = [&tensor_name = name](const std::string& module) {
        return tensor_name.find("." + module + ".") != std::string::npos;
      };
      if (std::ranges::none_of(config.modules_to_save, covers_it))
        config.modules_to_save.push_back(table == "embed_out" ? "lm_head" : table);
    }
  }
}

const char* peft_task_of(const ModelDescription& description) {
  if (description.has_scores()) return "SEQ_CLS";
  return description.finds_answers() ? "QUESTION_ANS" : "CAUSAL_LM";
}

void write_adapter_config(const Path& folder, const AdapterConfig& config, const ModelDescription& description) {
  const Lora& lora = config.lora;
  // Some readers take only a whole number.
  const std::optional<int64_t> whole_alpha = as_integer(lora.alpha);
  Json values = {{"peft_type", "LORA"},
                 {"task_type", peft_task_of(description)},
                 {"base_model_name_or_path", config.base.empty() ? Json() : Json(config.base)},
                 {"inference_mode", true},
                 {"r", lora.rank},
                 {"lora_alpha", whole_alpha ? Json(*whole_alpha) : Json(lora.alpha)},
                 {"lora_dropout", lora.dropout},
                 {"use_rslora", lora.rank_stabilized},
                 {"target_modules", config.target_modules},
                 {"modules_to_save", config.modules_to_save.empty() ? Json() : Json(config.modules_to_save)},
                 {"bias", "none"},
                 {"fan_in_fan_out", std::ranges::any_of(projections_of(description.model), &Projection::conv1d)},
                 {"init_lora_weights", true}};
  if (!config.target_parameters.empty()) values["target_parameters"] = config.target_parameters;
  write_json(folder / adapter_config_name, values);
}

std::map<std::string, std::string> peft_names(const Model& model) {
  constexpr const char* prefix = "base_model.model.";
  std::map<std::string, std::string> names;
  for (const Parameter& tensor : tensors_of(model.parameters)) {
    if (!tensor.frozen) names[tensor.name] = prefix + tensor.name;
  }
  // PEFT wraps a module of experts once for each adapted parameter, so that its first parameter's adapter is innermost.
  std::map<std::string, std::string> wrappers;
  const std::vector<Projection> projections = projections_of(model);
  for (const Projection& projection : projections | std::views::reverse) {
    if (projection.experts == 0 || !names.contains(projection.lora_a())) continue;
    const std::string module = projection.name.substr(0, projection.name.rfind('.'));
    std::string& wrapper = wrappers[module];
    wrapper += wrapper.empty() ? prefix + module : ".base_layer";
    names[projection.lora_a()] = wrapper + ".lora_A.weight";
    names[projection.lora_b()] = wrapper + ".lora_B.weight";
  }
  return names;
}

TensorSources open_adapter_weights(const Path& folder, const Model& model) {
  const Path path = folder / fmt::format("{}.safetensors", adapter_weights_stem);
  if (!exists(path) && exists(folder / fmt::format("{}.bin", adapter_weights_stem))) {
    refuse("{}: has no {}. Its weights are pickled: load the adapter in PEFT and call save_pretrained.",
           folder.string(), path.filename().string());
  }
  std::map<std::string, StoredTensor> stored = open_safetensors(path);
  const std::map<std::string, std::string> names = peft_names(model);
  TensorSources sources;
  for (const Parameter& wanted : tensors_of(model.parameters)) {
    if (wanted.frozen) continue;
    const auto found = stored.extract(names.at(wanted.name));
    if (!found)
      refuse("{}: lacks {}, which its {} asks for.", path.string(), names.at(wanted.name), adapter_config_name);
    const StoredTensor& tensor = found.mapped();
    if (!tensor.type)
      refuse("{}: {} is of type {}, but F32, BF16 or F16 is needed.", path.string(), found.key(), tensor.type_name);
    if (tensor.shape != wanted.shape) {
      refuse("{}: {} has shape {}, but this base model needs {}. Is the adapter of another model?", path.string(),
             found.key(), shown(tensor.shape), shown(wanted.shape));
    }
    // After a resize PEFT saves a table under two more names: once as it is, and once as it was before training.
    const std::string module = found.key().substr(0, found.key().rfind('.'));
    for (const char* copy : {".modules_to_save.weight", ".original_module.weight"}) stored.erase(module + copy);
    sources[wanted.name] = std::bind_front(&StoredTensor::read, tensor);
  }
  if (!stored.empty()) {
    refuse("{}: has {}, for which this base model and {} have no place.", path.string(), stored.begin()->first,
           adapter_config_name);
  }
  return sources;
}

}  // namespace shardwise
