// Tokens that are cut out of a text before anything else sees it, such as <|im_end|>.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/trie.h"

namespace shardwise {

struct AddedToken {
  std::string text{};
  bool normalized = false;  // it is searched for in the normalised text
  bool strips_left = false;
  bool strips_right = false;
  bool single_word = false;
  int32_t id = -1;
};

class AddedTokens {
 public:
  explicit AddedTokens(std::vector<AddedToken> tokens = {});

  struct Segment {
    std::string_view text;  // a token's includes the white space that it strips
    int32_t id;             // -1 for what lies between tokens
  };
  // The segments make up the text. Of tokens that overlap, the leftmost counts, and of those the longest.
  std::vector<Segment> cut(std::string_view text) const;

 private:
  std::vector<AddedToken> tokens_;
  Trie trie_;  // of their places in tokens_
  std::bitset<256> first_bytes_;
};

}  // namespace shardwise
