// SentencePiece's Unigram model, as T5 and XLM-RoBERTa have it: of all ways to cut a word, the most probable.
#pragma once

#include "data/tokenizer/subwords.h"

namespace shardwise {

std::unique_ptr<Subwords> read_unigram(const Json& model);

}  // namespace shardwise
