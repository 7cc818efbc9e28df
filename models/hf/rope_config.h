// The keys of a config.json that describe rotary position embedding (RoPE).
#pragma once

#include <cstdint>
#include <vector>

#include "models/hf/config_file.h"

namespace shardwise {

// Returns the frequencies for half a head, and refuses any kind of RoPE that the kernels lack. It leaves the settings
// in `file` in the forms of both transformers 4 and 5.
std::vector<float> read_rope_frequencies(ConfigFile& file, int64_t head_size, int64_t context);

}  // namespace shardwise
