// The "decoder" of a tokenizer.json, which turns a token's spelling back into text.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

class Decoder {
 public:
  // Without a description, tokens are joined by spaces.
  explicit Decoder(const Json& description = {});

  // Returns bytes, which may be a part of a character. A text's first token loses the space that encoding put there.
  std::string operator()(std::string spelling, bool is_first) const;

 private:
  void add(const Json& step);

  std::vector<std::function<std::string(const std::string&, bool is_first)>> steps_;
  bool fused_ = false;  // from here on, steps are meant for the whole text
};

}  // namespace shardwise
