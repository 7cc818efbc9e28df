// Other spellings of keys: those that DeepSpeed and the Trainer have renamed, and short forms such as `"bf16": true`.
#pragma once

#include <string>

#include "runtime/io/json.h"

namespace shardwise {

// Returns the config in today's spelling. Refuses one that has a key in both.
Json with_new_spellings(Json config, const std::string& origin);

}  // namespace shardwise
