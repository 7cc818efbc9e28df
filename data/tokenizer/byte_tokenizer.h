// The tokenizer "bytes", whose ids 0 to 255 are a text's bytes, in the files that transformers reads.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/io/json.h"

namespace shardwise {

constexpr const char* byte_end_text = "<|endoftext|>";

void write_byte_tokenizer(const Path& folder, std::optional<int32_t> end_token, int64_t context);

// Whether a tokenizer.json has the model that write_byte_tokenizer() writes.
bool is_byte_tokenizer(const Json& description);

}  // namespace shardwise
