// The "normalizer" of a tokenizer.json: what is done to a text before it is split into words.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

// Where a piece of text stands. Many tokenizers put a space before a text, or after each added token too.
enum class TextPlace : uint8_t {
  start,
  inside,     // after an added token or another word
  continued,  // it goes on where a text that was encoded apart has ended, so nothing is put before it
};

// Calls `visit` for a step alone, or for those in a Sequence's `list`.
void for_steps(const Json& step, const char* list, const std::function<void(const Json&)>& visit);

class Normalizer {
 public:
  explicit Normalizer(const Json& description = {});

  bool is_empty() const { return steps_.empty(); }
  std::string operator()(std::string_view text, TextPlace place) const;

 private:
  void add(const Json& step);

  std::vector<std::function<std::string(std::string_view, TextPlace)>> steps_;
};

}  // namespace shardwise
