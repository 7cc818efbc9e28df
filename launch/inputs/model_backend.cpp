#include "launch/inputs/model_backend.h"

#include "models/bridge/bridged_model.h"
#include "models/families/table.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// Empty if the model names none, or one that is no text. The built-in families then say what is wrong.
std::string stated_model_type(const Settings& settings, const ModelSource& source) {
  const Json type = ConfigFile(source.config, settings.model.overrides()).values().value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

[[noreturn]] void refuse_without_bridge(const Settings& settings, const ModelSource& source, const std::string& type) {
  const std::string text =
      "needs PyTorch, which only the Python package can run.\nInstall it from the checkout with `pip install "
      "'.[torch]'`, and use the shardwise command that it brings.";
  if (*settings.model.backend == "pytorch") settings.model.backend.reject("that " + text);
  if (is_built_in_family(type))
    refuse("{} was trained with model.backend pytorch, and so {}", source.trained.value_or("").string(), text);
  ConfigFile(source.config, settings.model.overrides())
      .reject("model_type", fmt::format("the built-in families are {}.\nAny other model {}",
                                        listed(built_in_families(), "and"), text));
}

}  // namespace

DescribeModel choose_backend(const Settings& settings, const ModelSource& source, const Bridge* bridge, const Hub& hub,
                             const TaskOptions& task) {
  const ModelSettings& keys = settings.model;
  const std::string type = stated_model_type(settings, source);
  const bool was_bridged = source.note && source.note->is_bridged;
  const bool has_fresh_base = source.note && source.note->name.empty();
  if (has_fresh_base && *keys.backend != "auto" && was_bridged != (*keys.backend == "pytorch"))
    keys.backend.reject("the other back end has drawn the model's frozen weights. Leave the key out.");
  const bool needs_pytorch = was_bridged || (!type.empty() && !is_built_in_family(type));
  if (*keys.backend == "native" || (*keys.backend == "auto" && !needs_pytorch))
    return std::bind_front(describe_model, source.config);
  if (bridge == nullptr) refuse_without_bridge(settings, source, type);
  if (*keys.trust_remote_code) hub.fetch_code(source.base_name);
  const ModuleRequest request{.folder = source.base ? source.base : source.trained,
                              .trusts_remote_code = *keys.trust_remote_code,
                              .classes = std::ssize(task.labels),
                              .drops = task.drops};
  return [=, config = source.config](const ModelOverrides& overrides) {
    return describe_bridged_model(*bridge, config, overrides, request);
  };
}

}  // namespace shardwise
