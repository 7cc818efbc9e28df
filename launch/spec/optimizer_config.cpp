#include "launch/spec/optimizer_config.h"

#include <fnmatch.h>

#include <algorithm>

#include "runtime/numerics/moment_codes.h"
#include "runtime/weights.h"
#include "sharding/optimizer/momentum.h"
#include "sharding/optimizer/muon.h"

namespace shardwise {
namespace {

// A tensor belongs to the first group that matches it.
ParameterGroups read_parameter_groups(const OptimizerSettings& keys, const Model& model) {
  ParameterGroups groups{*keys.weight_decay};
  if (!keys.groups.has_value()) return groups;
  std::vector<Parameter> trained = tensors_of(model.parameters);
  std::erase_if(trained, [](const Parameter& tensor) { return tensor.frozen; });
  for (const Json& group : *keys.groups) {
    const ParameterGroups::Values values{
        group.value("lr_factor", 1.0),
        group.contains("weight_decay") ? std::optional(group["weight_decay"].get<double>()) : std::nullopt};
    for (const std::string pattern : group.at("match")) {
      const size_t before = groups.by_tensor.size();
      for (const Parameter& tensor : trained) {
        if (::fnmatch(pattern.c_str(), tensor.name.c_str(), FNM_NOESCAPE) == 0)
          groups.by_tensor.emplace(tensor.name, values);
      }
      if (groups.by_tensor.size() > before || trained.empty()) continue;
      keys.groups.reject(
          fmt::format("{} matches no trained tensor that an earlier pattern has left. A pattern must match a whole "
                      "name, such as {}.",
                      shown(pattern), trained[trained.size() / 2].name));
    }
  }
  return groups;
}

void check_groups_keep_blocks_whole(const OptimizerSettings& keys, const ParameterGroups& groups, const Model& model) {
  const auto values_of = [&](const std::string& name) {
    return groups.by_tensor.contains(name) ? groups.by_tensor.at(name) : ParameterGroups::Values{};
  };
  for (const Parameter& parameter : model.parameters) {
    const std::vector<Parameter> parts = tensors_of({parameter});
    int64_t end = 0;
    for (size_t part = 0; part + 1 < parts.size(); ++part) {
      end += parts[part].elements();
      if (end % moment_block == 0 || values_of(parts[part].name) == values_of(parts[part + 1].name)) continue;
      keys.groups.reject(fmt::format("{} and {} share a block of 8-bit moments, so they need the same group.",
                                     parts[part].name, parts[part + 1].name));
    }
  }
}

void refuse_optimizer_keys(const Settings& settings, const Workload& workload) {
  for (const auto& [key, entry] : *settings.entries) {
    if ((lies_in(key, "optimizer") || key == "optim") && entry.is_stated() && key != settings.optimizer.lr.key()) {
      entry.reject(fmt::format("{} brings its own optimizer, {}, which takes only the learning rate from a config.",
                               workload.name, workload.optimizer->name()));
    }
  }
}

}  // namespace

std::shared_ptr<const Optimizer> read_optimizer(const Settings& settings, const Workload* workload,
                                                const Model& model) {
  if (workload != nullptr && workload->optimizer) {
    refuse_optimizer_keys(settings, *workload);
    return workload->optimizer;
  }
  const OptimizerSettings& keys = settings.optimizer;
  const std::string& type = *keys.type;
  if (keys.lr.entry().spelling.ends_with("muon_lr") && type != "Muon")
    keys.lr.reject("that is for the optimizer.type Muon.");
  ParameterGroups groups = read_parameter_groups(keys, model);
  if (type == "SGD" && *keys.nesterov && *keys.momentum == 0) keys.nesterov.reject("that needs a momentum above 0.");
  if (type == "SGD") return make_sgd(*keys.momentum, *keys.nesterov, std::move(groups));
  if (type == "Lion") return make_lion(keys.betas->front(), keys.betas->back(), std::move(groups));
  if (type == "AdamW8bit") check_groups_keep_blocks_whole(keys, groups, model);
  const AdamSettings adam{.beta1 = keys.betas->front(),
                          .beta2 = keys.betas->back(),
                          .epsilon = *keys.eps,
                          .weight_decay = *keys.weight_decay,
                          .decoupled = keys.adam_w_mode.value_or(true),
                          .bias_correction = *keys.bias_correction,
                          .has_8_bits = type == "AdamW8bit",
                          .lr_factor = keys.adam_lr.has_value() && *keys.lr > 0 ? *keys.adam_lr / *keys.lr : 1,
                          .by_tensor = std::move(groups.by_tensor)};
  if (type != "Muon") return make_adamw(adam);
  auto muon = make_muon(
      {*keys.momentum, *keys.nesterov, static_cast<int>(*keys.ns_steps), *keys.adjust_lr_fn == "match_rms_adamw", adam},
      model);
  const auto is_taken = [&](const Parameter& one) { return !one.frozen && muon->matrix_rule()->takes(one); };
  if (model.trained_parameter_count() > 0 && std::ranges::none_of(model.parameters, is_taken))
    keys.type.reject("Muon is for the matrices of a model's blocks, and this run trains none. Use AdamW.");
  return muon;
}

}  // namespace shardwise
