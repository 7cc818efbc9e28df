// Configs as DeepSpeed reads them: JSON with comments, trailing or missing commas, and keys or words without quotes.
#pragma once

#include <string>
#include <string_view>

#include "runtime/io/json.h"

namespace shardwise {

// Strict JSON means what it always does. Refuses, by their keys, placeholders such as ${stage} that are left in it.
Json parse_hjson(std::string_view text, const std::string& source);

}  // namespace shardwise
