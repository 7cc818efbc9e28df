// Describes a PyTorch module as a model like any other.
#pragma once

#include <memory>

#include "models/bridge/bridge.h"
#include "models/description.h"
#include "runtime/weights.h"

namespace shardwise {

ModelDescription describe_bridged_module(const std::shared_ptr<const BridgedModule>& module);

// A causal language model of transformers, from a config.json or from the overrides alone. `request` says where its
// code is, and whether that may run.
ModelDescription describe_bridged_model(const Bridge& bridge, const std::optional<Path>& config,
                                        ModelOverrides overrides, ModuleRequest request);

// The starting weights of a module that has no folder.
WeightSource bridged_fresh_weights(const ModelDescription& description, uint64_t seed);

}  // namespace shardwise
