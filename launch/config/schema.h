// The table of keys as editors and people read it: configs/schema.json and docs/keys.md.
#pragma once

#include <string>

#include "runtime/io/json.h"

namespace shardwise {

// It checks each key alone. Whether keys go together, and the model's own keys, are left to `shardwise plan`.
Json config_schema();

// The manual's page of keys, in Markdown.
std::string key_reference();

}  // namespace shardwise
