#include "launch/inputs/tuning_config.h"

#include <fnmatch.h>

#include <algorithm>

#include "launch/inputs/lora_modules.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

bool matches_shell_pattern(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

std::string hint_for_pattern(const std::string& pattern, const ModelDescription& description,
                             const std::vector<Parameter>& tensors) {
  if (description.tied_head && matches_shell_pattern(pattern, head_table_name))
    return fmt::format("The head is tied to {}, so name that.",
                       description.model.parameters[*description.tied_head].name);
  for (const std::string& wider : {pattern + ".*", "*." + pattern, "*." + pattern + ".*"}) {
    if (std::ranges::any_of(tensors, [&](const Parameter& one) { return matches_shell_pattern(wider, one.name); }))
      return fmt::format("A pattern must match a whole name, as {} does.", shown(wider));
  }
  return fmt::format("Names are such as {} and {}.", tensors.front().name, tensors[tensors.size() / 2].name);
}

void add_frozen(TuningSpec& spec, const Settings& settings, const ModelDescription& description) {
  const std::vector<Parameter> tensors = tensors_of(description.model.parameters);
  for (const std::string& pattern : spec.freeze) {
    bool matches = false;
    for (const Parameter& tensor : tensors) {
      if (!matches_shell_pattern(pattern, tensor.name)) continue;
      matches = true;
      spec.frozen.insert(tensor.name);
    }
    if (matches) continue;
    settings.tuning.freeze.reject(fmt::format("{} matches no tensor of the model. {}", shown(pattern),
                                              hint_for_pattern(pattern, description, tensors)));
  }
}

// A stored adapter's settings stand, and a config that states others is refused. Only the dropout may change.
AdapterConfig read_adapter_keys(const TuningSettings& stated, const ModelSource& source) {
  AdapterConfig adapter =
      source.adapter.value_or(AdapterConfig{.lora = {*stated.r, *stated.alpha, *stated.dropout, *stated.use_rslora},
                                            .target_modules = *stated.target_modules});
  const auto check = [&](const auto& setting, const auto& value) {
    if (setting.stated_or(value) == value) return;
    setting.reject(fmt::format("the adapter in {} has {}. Leave the key out.", source.trained.value_or("").string(),
                               shown(value)));
  };
  check(stated.r, adapter.lora.rank);
  check(stated.alpha, adapter.lora.alpha);
  check(stated.use_rslora, adapter.lora.rank_stabilized);
  adapter.lora.dropout = stated.dropout.stated_or(adapter.lora.dropout);
  adapter.target_modules = stated.target_modules.stated_or(adapter.target_modules);
  if (source.adapter) check(stated.target_parameters, adapter.target_parameters);
  adapter.target_parameters = stated.target_parameters.stated_or(adapter.target_parameters);
  if (!adapter.target_parameters.empty() && adapter.lora.dropout > 0)
    stated.dropout.reject("PEFT has no dropout for lora.target_parameters. Set it to 0.");
  adapter.modules_to_save = stated.modules_to_save.stated_or(adapter.modules_to_save);
  adapter.base = source.base_name;
  return adapter;
}

void add_lora(TuningSpec& spec, const TuningSettings& stated, const ModelDescription& description,
              const ModelSource& source) {
  // TRL's `use_peft: false` only says that no new adapter is made.
  if (!stated.lora.value_or(true) && stated.lora.entry().spelling == stated.lora.key())
    stated.lora.reject("model.from is a LoRA adapter. `shardwise export --merge` makes a plain model of it.");
  if (!spec.freeze.empty())
    stated.freeze.reject(
        "`lora` freezes all but its adapters and lora.modules_to_save already. Leave one of the two out.");
  if (projections_of(description.model).empty())
    refuse("{}: `lora` is for the linear layers of a UnitGraph, and this model has none. It takes only `freeze`.",
           stated.lora.origin());
  if (const std::string type = stated.task_type.value_or("CAUSAL_LM");
      type != "CAUSAL_LM" && type != peft_task_of(description))
    stated.task_type.reject(
        fmt::format("this run's task makes it {}. Set task, or leave the key out.", peft_task_of(description)));
  AdapterConfig adapter = spec.stated_adapter = read_adapter_keys(stated, source);
  const ModuleErrors in_config = [&](const std::string& key, const std::string& rest) {
    if (key == "target_parameters") stated.target_parameters.reject(rest);
    (key == "target_modules" ? stated.target_modules.entry() : stated.modules_to_save.entry()).reject(rest);
  };
  const ModuleErrors in_folder = [&](const std::string& key, const std::string& rest) {
    refuse("{}: {} is not as shardwise needs it: {}", (source.trained.value_or("") / adapter_config_name).string(), key,
           rest);
  };
  if (!source.adapter) check_module_names(adapter, description, in_config);
  const Tuning stored = source.adapter ? lora_tuning(*source.adapter, description, in_folder) : Tuning{};
  static_cast<Tuning&>(spec) = lora_tuning(adapter, description, in_config);
  if (source.adapter && (stored.frozen != spec.frozen || stored.adapted != spec.adapted)) {
    const bool saves_others = stored.frozen != spec.frozen;
    in_config(
        saves_others ? "modules_to_save" : "target_modules",
        fmt::format("the adapter in {} has {}. Leave the key out.", source.trained.value_or("").string(),
                    shown(saves_others ? Json(source.adapter->modules_to_save) : source.adapter->target_modules)));
  }
  spec.adapter = as_peft_saves_it(std::move(adapter), description, spec);
}

// Whether a bitsandbytes folder holds a projection in NF4. Without its weights, its config tells.
bool is_stored_packed(const Projection& projection, const std::vector<std::string>& skipped,
                      const StoredWeights* stored) {
  if (stored != nullptr) return stored->is_packed(projection.weight());
  return std::ranges::none_of(skipped, [&](const std::string& module) {
    return projection.name.starts_with(module + ".") || projection.name.ends_with(module);
  });
}

void add_quantized(TuningSpec& spec, const Settings& settings, const ModelDescription& description,
                   const StoredWeights* stored) {
  const bool folder_is_packed =
      stored != nullptr ? !stored->packed().empty() : description.unquantized_modules.has_value();
  const std::vector<std::string> skipped = description.unquantized_modules.value_or(std::vector<std::string>{});
  for (const Projection& projection : projections_of(description.model)) {
    if (spec.frozen.contains(projection.weight()) &&
        (!folder_is_packed || is_stored_packed(projection, skipped, stored)))
      spec.quantized.insert(projection.weight());
  }
  if (!spec.quantized.empty()) return;
  if (folder_is_packed) {
    settings.model.from.reject(
        "its weights are quantised, and so cannot be trained. Add a `lora` section for QLoRA, "
        "or set quantization to none to train their dequantised values.");
  }
  settings.tuning.quantization.reject(
      "it is for the frozen linear layers of a model's blocks, and this run has none. "
      "Add a `lora` section for QLoRA.");
}

}  // namespace

TuningSpec read_tuning(const Settings& settings, const ModelDescription& description, const ModelSource& source,
                       const StoredWeights* stored, Mode mode) {
  const BaseNote earlier = source.note.value_or(BaseNote{});
  const TuningSettings& stated = settings.tuning;
  TuningSpec spec{tuning_stated_in(description.model), stated.freeze->empty() ? earlier.freeze : *stated.freeze};
  const bool has_lora = source.adapter || stated.lora.value_or(false);
  has_lora ? add_lora(spec, stated, description, source) : add_frozen(spec, settings, description);

  const std::vector<Parameter> tensors = tensors_of(description.model.parameters);
  if (mode == Mode::train && !has_lora && spec.frozen.size() == tensors.size())
    stated.freeze.reject("that leaves nothing to train.");
  const bool usually_nf4 = earlier.nf4 || description.unquantized_modules;
  if (stated.quantization.stated_or(usually_nf4 ? "nf4" : "none") != "nf4") return spec;
  // An evaluation trains nothing. It quantises all that it can, unless the config says what a training would leave.
  if (mode == Mode::evaluate && spec.frozen.empty()) {
    for (const Parameter& tensor : tensors) spec.frozen.insert(tensor.name);
  }
  add_quantized(spec, settings, description, stored);
  return spec;
}

Tuning usual_lora(const ModelDescription& description, int64_t rank) {
  return lora_tuning({.lora = {.rank = rank}, .target_modules = "all-linear"}, description, {});
}

Tuning with_nf4(Tuning tuning, const Model& plain) {
  for (const Projection& projection : projections_of(plain)) {
    if (tuning.frozen.contains(projection.weight())) tuning.quantized.insert(projection.weight());
  }
  return tuning;
}

}  // namespace shardwise
