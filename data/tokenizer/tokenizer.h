// Text to ids and back: byte-level BPE from a tokenizer.json, or plain bytes.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pattern.h"

namespace shardwise {

// Pieces that one thread has encoded before.
using PieceCache = StringMap<Ids>;

class Tokenizer {
 public:
  // The ids 0 to 255 are a text's bytes, whether or not they are UTF-8.
  explicit Tokenizer(std::optional<int32_t> end_token);
  // From a tokenizer.json. It refuses any kind but byte-level BPE. `settings` is tokenizer_config.json, whose eos_token
  // wins over `end_token`.
  Tokenizer(const Json& description, Json settings, std::optional<int32_t> end_token, const std::string& source);
  static Tokenizer open(const Path& folder, std::optional<int32_t> end_token);

  // Appends the text's ids. Throws InputError, without saying where, for text that is not UTF-8.
  void encode(std::string_view text, Ids& ids, PieceCache& cache) const;
  // The same after the start tokens, unless the text begins with them.
  void encode_start(std::string_view text, Ids& ids, PieceCache& cache) const;
  // Returns bytes, which may end inside a character. An id without a token gives none.
  std::string decode(std::span<const int32_t> ids) const;

  // Whether the two sides of `at`, encoded apart, give the ids of the whole.
  bool can_cut(std::string_view text, size_t at) const;

  // The id of an added token, unless that token strips the white space around it.
  std::optional<int32_t> id_of(std::string_view token) const;
  const Ids& start_tokens() const { return start_tokens_; }
  std::optional<int32_t> end_token() const { return end_token_; }
  int64_t size() const;
  bool is_bytes() const { return is_bytes_; }
  // tokenizer_config.json, with the folder's chat template.
  const Json& settings() const { return settings_; }
  // Differs for tokenizers that encode differently.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  struct Added {
    int32_t id = 0;
    bool strips_left = false;
    bool strips_right = false;
  };
  // Tokens that are cut out of the text before anything else sees it.
  struct AddedTokens {
    // Calls plain(text) for what lies between those tokens.
    template <class Plain>
    void cut(std::string_view text, Ids& ids, const Plain& plain) const;

    StringMap<Added> tokens;
    std::set<size_t, std::greater<>> lengths;
    std::bitset<256> first_bytes;
  };

  void read_added_tokens(const Json& tokens);
  void read_normalizer(const Json& normalizer);
  void read_pre_tokenizer(const Json& step);
  void read_post_processor(const Json& step);
  void encode_plain(std::string_view text, Ids& ids, PieceCache& cache) const;

  Bpe bpe_;
  bool is_bytes_ = false;
  bool composes_ = false;
  bool byte_level_ = false;
  bool prefix_space_ = false;
  std::vector<Pattern> patterns_;
  AddedTokens raw_added_;
  AddedTokens normalized_added_;
  std::unordered_map<int32_t, std::string> added_texts_;
  Ids start_tokens_;
  std::optional<int32_t> end_token_;
  Json settings_ = Json::object();
  std::string fingerprint_;
};

// A special token's text in tokenizer_config.json, or nothing.
std::string special_token(const Json& settings, const char* key);

}  // namespace shardwise
