// The files that transformers keeps beside a tokenizer.json: its special tokens, further added tokens and chat
// templates.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "data/tokenizer/added_tokens.h"
#include "runtime/io/json.h"

namespace shardwise {

// In the order in which transformers adds them, which decides their ids.
inline constexpr std::array special_token_roles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                "pad_token", "cls_token", "mask_token"};

// Returns a folder's tokenizer_config.json, with what its other files add to that.
Json read_tokenizer_config(const Path& folder);

// A tokenizer's added tokens, in the order in which transformers adds them. They have no ids yet, and a later entry
// replaces an earlier one of the same text. `listed` are those of tokenizer.json.
std::vector<AddedToken> added_tokens_in(const Json& listed, const Json& config);

// The texts of eos_token, bos_token and their like, by those names.
std::map<std::string, std::string> special_tokens_in(const Json& config);

// The chat templates by name. The usual one is "default".
std::map<std::string, std::string> chat_templates_in(const Json& config);

}  // namespace shardwise
