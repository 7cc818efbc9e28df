// Finds a model's folder: as a path, or by its hub name in the Hugging Face cache.
#pragma once

#include <optional>
#include <string>

#include "runtime/file.h"

namespace shardwise {

std::optional<Path> find_model_folder(const std::string& path_or_name);

// What to tell a user whose model was not found, to follow "..., but ".
std::string missing_model_advice(const std::string& path_or_name);

}  // namespace shardwise
