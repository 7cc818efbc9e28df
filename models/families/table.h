// The built-in model families, by the model_type of their config.json.
#pragma once

#include <optional>

#include "models/description.h"

namespace shardwise {

// Builds the model that a config.json describes, or the overrides alone. It reads no weights.
ModelDescription describe_model(const std::optional<Path>& config, ModelOverrides overrides);

}  // namespace shardwise
