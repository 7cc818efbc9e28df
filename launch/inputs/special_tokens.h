// data.add_special_tokens: tokens that a run adds to its tokenizer, and writes into the tokenizer's files.
#pragma once

#include <map>
#include <string>

#include "data/tokenizer/tokenizer.h"
#include "launch/config/settings.h"

namespace shardwise {

SpecialTokens read_special_tokens(const DataSettings& data);

// `files` are those of a tokenizer's folder, by name. The `tokenizer` has the tokens already.
void add_to_tokenizer_files(std::map<std::string, std::string>& files, const SpecialTokens& special,
                            const Tokenizer& tokenizer);

}  // namespace shardwise
