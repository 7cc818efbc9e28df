// The files of a Hugging Face folder that say how its model reads and writes text.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

constexpr const char* generation_config_name = "generation_config.json";

bool has_tokenizer(const Path& folder);
// The content of a tokenizer's files, by their names.
std::map<std::string, std::string> read_tokenizer_files(const Path& folder);

// The eos_token_id values of a config.json or a generation_config.json. None if the file is missing.
std::vector<int32_t> end_tokens_in(const Path& file);
// Makes the folder's model stop at this token. With `keeps_others`, it still stops at those that it did before.
void declare_end_token(const Path& folder, int32_t token, bool keeps_others);
void declare_start_token(const Path& folder, std::optional<int32_t> token);

}  // namespace shardwise
