// The "model" of a tokenizer.json: a vocabulary, and a way to cut a word into its tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

using Ids = std::vector<int32_t>;

constexpr int64_t largest_vocabulary = 1 << 24;

// A map from strings that is searched by views.
struct ViewHash : std::hash<std::string_view> {
  using is_transparent = void;
};
template <class Value>
using StringMap = std::unordered_map<std::string, Value, ViewHash, std::equal_to<>>;

// Like all that reads a part of a tokenizer.json, it throws InputError in words about "it", the file.
int32_t read_token_id(const Json& value);
// A key's value, or `fallback` if it is missing or null.
template <class Value>
Value option_in(const Json& object, const char* key, const Value& fallback) {
  return object.contains(key) && !object[key].is_null() ? object[key].get<Value>() : fallback;
}

class Subwords {
 public:
  virtual ~Subwords() = default;

  // Appends the ids of a word that is valid UTF-8.
  virtual void encode(std::string_view word, Ids& ids) const = 0;
  // The length of a start of `word` that has the same ids alone as within it. Short parts are found in a cache.
  virtual size_t first_part(std::string_view word) const { return word.size(); }

  std::optional<int32_t> id_of(std::string_view spelling) const;
  // By id. An id that no token has is empty.
  const std::vector<std::string>& spellings() const { return spellings_; }
  int64_t token_count() const { return count_; }

 protected:
  // From an object of ids by spelling, or a list of pairs of a spelling and a score.
  explicit Subwords(const Json& vocabulary);

  int32_t required_id(std::string_view spelling) const;
  // Appends a token such as <0x0A> for each byte. It returns false, and appends nothing, if one is missing.
  bool append_byte_tokens(std::string_view text, Ids& ids) const;

 private:
  std::vector<std::string> spellings_;
  StringMap<int32_t> ids_;
  int64_t count_;
};

// WordPiece, as BERT has it, takes the longest token that fits, again and again.
std::unique_ptr<Subwords> read_word_piece(const Json& model);
// Each word is one token.
std::unique_ptr<Subwords> read_word_level(const Json& model);

}  // namespace shardwise
