// What the writer and the reader of a checkpoint's manifest share. docs/checkpoints.md has the format.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "runtime/io/hash.h"
#include "runtime/io/json.h"
#include "runtime/weights.h"

namespace shardwise {

constexpr const char* manifest_name = "manifest.json";

inline std::string shard_file_name(int64_t slot) { return fmt::format("rank-{:05}.safetensors", slot); }

// The version that is written. Each is a superset of the one before: 2 may leave frozen tensors out, 3 may hold
// pieces in bf16, and 4 may hold pieces of bytes and the states of any optimizer.
constexpr int checkpoint_format = 4;

// Calls back for each tensor that a run of a state's values belongs to. A block may span the parts of a fused
// parameter, so a state with blocks is filed under the first part as a whole.
inline void for_state_parts(const Parameter& parameter, int64_t block, int64_t first, int64_t count,
                            const std::function<void(const PartRun&)>& visit) {
  if (block > 1) return visit({.first = first, .count = count});
  for_parts(parameter, first, count, visit);
}

// The manifest's first member is a checksum of all the text after it. That holds for every version.
constexpr std::string_view manifest_opening = "{\"checksum\": \"";
constexpr size_t checksum_digits = 32;

inline std::string sealed(const Json& manifest) {
  const std::string rest = "\"," + json_text(manifest, /*indent=*/1).substr(1) + "\n";
  return std::string(manifest_opening) + Hash().add(rest).digest() + rest;
}

inline bool is_sealed(std::string_view text) {
  const size_t rest = manifest_opening.size() + checksum_digits;
  return text.size() > rest &&
         text.substr(0, rest) == std::string(manifest_opening) + Hash().add(text.substr(rest)).digest();
}

}  // namespace shardwise
