// Reads the keys under `optimizer`.
#pragma once

#include <memory>

#include "launch/config/settings.h"
#include "launch/trainer.h"

namespace shardwise {

// The workload's own optimizer if it has one, and otherwise the one that optimizer.type names.
std::shared_ptr<const Optimizer> read_optimizer(const Settings& settings, const Workload* workload, const Model& model);

}  // namespace shardwise
