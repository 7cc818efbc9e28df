// Byte-pair encoding: over bytes that are spelt as characters, as in GPT-2, or over characters with a fallback to
// bytes, as in Llama 2.
#pragma once

#include "data/tokenizer/subwords.h"

namespace shardwise {

std::unique_ptr<Subwords> read_bpe(const Json& model);

}  // namespace shardwise
