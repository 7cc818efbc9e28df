// The fourth stage from configs to Settings: every key that has no value gets its default, and the keys that other
// settings leave without effect are marked as idle.
#pragma once

#include "launch/config/entry.h"

namespace shardwise {

// A run whose model is named by model_name_or_path is a Trainer recipe, and gets the Trainer's defaults. `kept` has, by
// key, the defaults that a resumed run began with. They come first, and null there stands for no value. It refuses a
// stated value that would change the results, and that nothing would use.
Entries with_defaults(Entries entries, const Json& kept);

}  // namespace shardwise
