// The .idx of a Megatron data set, which says how its .bin is to be read.
#pragma once

#include <cstdint>

#include "runtime/io/file.h"

namespace shardwise {

struct MegatronIds {
  int64_t width = 0;
  bool is_signed = false;
};

// Refuses an index whose sequences are not the .bin's bytes from end to end, or whose ids are no integers.
MegatronIds read_megatron_index(const Path& index, int64_t data_bytes);

}  // namespace shardwise
