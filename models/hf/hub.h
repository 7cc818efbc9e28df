// Finds a model's folder: as a path, or by its hub name in the Hugging Face cache.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/io/file.h"

namespace shardwise {

// What a caller reads of a folder. Each includes those before it.
enum class Needs : uint8_t { config, tokenizer, weights };

std::optional<Path> find_model_folder(const std::string& path_or_name);

// The same, but a model that the cache lacks, whole or in part, is first downloaded with `hf`, if that is installed
// and HF_HUB_OFFLINE is not set. Throws InputError if that fails.
std::optional<Path> fetch_model_folder(const std::string& path_or_name, Needs needs);

// What to tell a user whose model was not found, to follow "..., but ".
std::string missing_model_advice(const std::string& path_or_name);

// fetch_model_folder() for a command line's `flag`. It refuses a name that it cannot find.
Path require_model_folder(const char* flag, const std::string& name, Needs needs);

}  // namespace shardwise
