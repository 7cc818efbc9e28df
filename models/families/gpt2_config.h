// GPT-2's keys in a config.json.
#pragma once

#include "models/families/gpt2.h"
#include "models/hf/config_file.h"

namespace shardwise {

// Every key that changes the maths is read or refused.
Gpt2Config read_gpt2_config(ConfigFile& file);

}  // namespace shardwise
