// The built-in model families, by the model_type of their config.json.
#pragma once

#include <optional>

#include "models/description.h"

namespace shardwise {

std::vector<std::string> built_in_families();
bool is_built_in_family(const std::string& model_type);

// Builds the model that a config.json describes, or the overrides alone. It reads no weights.
ModelDescription describe_model(const std::optional<Path>& config, const ModelOverrides& overrides);

}  // namespace shardwise
