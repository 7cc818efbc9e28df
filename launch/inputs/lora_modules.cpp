#include "launch/inputs/lora_modules.h"

#include <algorithm>
#include <set>

#include "data/tokenizer/pattern.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }
std::string short_name(const std::string& module) { return module.substr(module.rfind('.') + 1); }

bool is_all_linear(const Json& targets) { return targets.is_string() && lowercase(targets) == "all-linear"; }
bool names_module(const std::string& name, const std::string& module) { return ("." + module).ends_with("." + name); }
bool lies_within(const std::string& name, const std::string& tensor) {
  return ("." + tensor).find("." + name + ".") != std::string::npos;
}

// As transformers has them, where a tied head is a module too.
std::vector<std::string> tensor_names(const ModelDescription& description) {
  std::vector<std::string> names;
  for (const Parameter& tensor : tensors_of(description.model.parameters)) names.push_back(tensor.name);
  if (description.tied_head) names.emplace_back(head_table_name);
  return names;
}

std::vector<std::string> short_projection_names(const Model& model) {
  std::vector<std::string> names;
  for (const Projection& projection : projections_of(model)) {
    if (projection.experts == 0 && std::ranges::count(names, short_name(projection.name)) == 0)
      names.push_back(short_name(projection.name));
  }
  return names;
}

bool has_fused_experts(const Model& model) {
  return std::ranges::any_of(projections_of(model),
                             [](const Projection& projection) { return projection.experts > 0; });
}

// Empty for a model without fused experts.
std::string advice_on_experts(const Model& model) {
  std::set<std::string> names;
  for (const Projection& projection : projections_of(model)) {
    if (projection.experts > 0)
      names.insert(short_name(module_of(projection.name)) + "." + short_name(projection.name));
  }
  return names.empty()
             ? ""
             : fmt::format("\nFor adapters on its experts, set lora.target_parameters to {}.", json_text(names));
}

std::vector<std::string> saved_modules(const AdapterConfig& adapter, const ModelDescription& description) {
  std::vector<std::string> names = adapter.modules_to_save;
  for (const int index : description.task_head) {
    const std::string module = module_of(description.model.parameters[index].name);
    if (std::ranges::count(names, module) == 0) names.push_back(module);
  }
  return names;
}

std::function<bool(const std::string&)> target_test(const Json& targets, const std::set<std::string>& projections,
                                                    const ModuleErrors& reject) {
  if (is_all_linear(targets)) return [&](const std::string& module) { return projections.contains(module); };
  if (targets.is_array()) {
    return [&](const std::string& module) {
      return std::ranges::any_of(targets, [&](const Json& name) { return names_module(name, module); });
    };
  }
  try {
    const Pattern whole_name(R"(\A(?:)" + targets.get<std::string>() + R"()\z)");
    return [whole_name](const std::string& module) { return whole_name.occurs_in(module); };
  } catch (const InputError&) {
    reject("target_modules", "that is no valid regular expression. For several names, give a list.");
    throw;
  }
}

void add_target_parameters(Tuning& tuning, const AdapterConfig& adapter, const Model& model,
                           const ModuleErrors& reject) {
  std::vector<Projection> experts = projections_of(model);
  std::erase_if(experts, [](const Projection& projection) { return projection.experts == 0; });
  for (const std::string& name : adapter.target_parameters) {
    bool matches = false;
    for (const Projection& projection : experts) {
      if (!names_module(name, projection.name)) continue;
      tuning.adapted.insert(projection.name);
      matches = true;
    }
    if (matches) continue;
    reject(
        "target_parameters",
        fmt::format("that key is for fused experts, and the model has none{}.",
                    experts.empty() ? "" : fmt::format(" named {}. It has such as {}", shown(name), experts[0].name)));
  }
}

}  // namespace

Tuning lora_tuning(const AdapterConfig& adapter, const ModelDescription& description, const ModuleErrors& reject) {
  std::set<std::string> projections;
  for (const Projection& projection : projections_of(description.model)) {
    if (projection.experts == 0) projections.insert(projection.name);
  }
  const auto is_target = target_test(adapter.target_modules, projections, reject);
  const std::vector<std::string> saved = saved_modules(adapter, description);

  Tuning tuning{.lora = adapter.lora};
  for (const std::string& tensor : tensor_names(description)) {
    if (std::ranges::any_of(saved, [&](const std::string& name) { return lies_within(name, tensor); })) continue;
    tuning.frozen.insert(tensor);
    const std::string module = module_of(tensor);
    if (!is_target(module)) continue;
    if (!projections.contains(module)) {
      reject("target_modules", fmt::format("that takes in {}, and shardwise adapts only the linear layers of blocks. "
                                           "To train it whole, name it in modules_to_save.",
                                           module));
    }
    tuning.adapted.insert(module);
  }
  add_target_parameters(tuning, adapter, description.model, reject);
  for (const std::string& tensor : description.other_tied) {
    if (!tuning.frozen.contains(tensor))
      reject("modules_to_save", fmt::format("several modules share {}, and PEFT would untie them.", tensor));
  }
  if (tuning.adapted.empty()) {
    reject("target_modules",
           fmt::format("that leaves no layer to adapt. Give a list out of {}, or a regular expression "
                       "for their whole names.",
                       listed(short_projection_names(description.model), "and")));
  }
  if (description.tied_head) {
    const std::string& embedding = description.model.parameters[*description.tied_head].name;
    tuning.unties_head = !tuning.frozen.contains(embedding) || !tuning.frozen.contains(head_table_name);
    if (!tuning.unties_head) tuning.frozen.erase(head_table_name);
  }
  return tuning;
}

void check_module_names(const AdapterConfig& adapter, const ModelDescription& description, const ModuleErrors& reject) {
  const std::vector<std::string> tensors = tensor_names(description);
  std::set<std::string> modules;
  for (const std::string& tensor : tensors) modules.insert(short_name(module_of(tensor)));
  for (const std::string& name : adapter.modules_to_save) {
    if (std::ranges::any_of(tensors, std::bind_front(lies_within, name))) continue;
    reject("modules_to_save", fmt::format("the model has no module {}.{}", shown(name),
                                          did_you_mean(name, {modules.begin(), modules.end()})));
  }
  if (!adapter.target_modules.is_array()) return;
  for (const std::string name : adapter.target_modules) {
    if (std::ranges::any_of(tensors, [&](const std::string& tensor) { return names_module(name, module_of(tensor)); }))
      continue;
    reject("target_modules",
           fmt::format("the model has no layer {}. Its linear layers are {}.{}", shown(name),
                       listed(short_projection_names(description.model), "and"), advice_on_experts(description.model)));
  }
}

AdapterConfig as_peft_saves_it(AdapterConfig adapter, const ModelDescription& description, const Tuning& tuning) {
  // A short name could also match a layer that was not trained, as in a vision tower, or make PEFT adapt experts.
  if (description.bridged || description.carries_other_tensors || has_fused_experts(description.model)) {
    adapter.target_modules = Json::array();
    for (const Projection& projection : projections_of(description.model)) {
      if (projection.experts == 0 && tuning.adapted.contains(projection.name))
        adapter.target_modules.push_back(projection.name);
    }
  }
  if (is_all_linear(adapter.target_modules)) adapter.target_modules = short_projection_names(description.model);
  adapter.modules_to_save = saved_modules(adapter, description);
  return adapter;
}

}  // namespace shardwise
