// Text to ids and back: by the pipeline of a tokenizer.json, or as plain bytes.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/decoder.h"
#include "data/tokenizer/pre_tokenizer.h"
#include "data/tokenizer/subwords.h"

namespace shardwise {

// Words that one thread has encoded before.
using WordCache = StringMap<Ids>;

// Where an offset of a text lies among its tokens. If it lies between two, and the text before it has the same tokens
// alone, all three are equal.
struct TokenBoundary {
  size_t unchanged;  // the tokens that the text before it shares with the whole
  size_t before;     // the number of tokens that end at it or earlier
  size_t started;    // the number of tokens that start before it
};

struct SpecialTokens {
  std::vector<std::string> texts{};
  std::map<std::string, std::string> roles{};  // such as "pad_token", for some of those texts
};

// The ids of one or two texts with their special tokens, and each token's segment.
struct TypedIds {
  Ids ids{};
  Ids types{};
};

class Tokenizer {
 public:
  // The ids 0 to 255 are a text's bytes, whether or not they are UTF-8.
  explicit Tokenizer(std::optional<int32_t> end_token);
  // From a tokenizer.json and its tokenizer_config.json. `end_token` is for when neither names one.
  Tokenizer(const Json& description, Json config, std::optional<int32_t> end_token, const std::string& source);
  static Tokenizer open(const Path& folder, std::optional<int32_t> end_token);
  // A copy that finds the end token's text in a text, as a chat template needs, even if that is no added token.
  Tokenizer with_end_token_added() const;
  // As transformers' add_special_tokens: a text that is no token yet gets the next id. It is not for bytes.
  void add(const SpecialTokens& special);

  // Appends the text's ids. Throws InputError, without saying where, for text that is not UTF-8.
  void encode(std::string_view text, Ids& ids, WordCache& cache, TextPlace place = TextPlace::start) const;
  // The same after the start tokens, unless the text begins with them.
  void encode_start(std::string_view text, Ids& ids, WordCache& cache) const;
  // Puts the special tokens around the ids of one or two texts, as calling a tokenizer of transformers does.
  TypedIds with_special_tokens(std::span<const Ids> texts) const;
  // Appends a text's ids, and finds offsets of it, which must be in rising order, among all of `ids`.
  std::vector<TokenBoundary> encode_and_locate(std::string_view text, std::span<const size_t> offsets, Ids& ids,
                                               WordCache& cache) const;
  // Returns bytes, which may end inside a character. An id without a token gives none.
  std::string decode(std::span<const int32_t> ids, TextPlace place = TextPlace::start) const;

  // Whether the two sides of `at`, encoded apart, give the ids of the whole.
  bool can_cut(std::string_view text, size_t at) const;

  // The added token with this text or id, or null.
  const AddedToken* added(std::string_view text) const;
  const AddedToken* added(int32_t id) const;
  // How a text names a token: an added token's own text, or else what it decodes to.
  std::string text_of(int32_t id) const;
  const Ids& start_tokens() const { return start_tokens_; }
  std::optional<int32_t> end_token() const { return end_token_; }
  int64_t size() const;
  bool is_bytes() const { return !subwords_; }
  // tokenizer_config.json, as read_tokenizer_config() returns it.
  const Json& config() const { return config_; }
  // Differs for tokenizers that encode differently.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  // A special token, or the place of a text.
  struct TemplateItem {
    std::optional<int32_t> id;
    size_t text;
    int32_t type;
  };
  using Template = std::vector<TemplateItem>;

  static Template read_template(const Json& step, const char* key);
  void read_added_tokens(const Json& listed);
  void index_added_tokens();
  void read_post_processor(const Json& step);
  void encode_segment(const AddedTokens::Segment& segment, TextPlace place, Ids& ids, WordCache& cache) const;
  void encode_word(std::string_view word, Ids& ids, WordCache& cache) const;
  TokenBoundary boundary_of(std::span<const int32_t> start, std::span<const int32_t> whole) const;

  AddedTokens raw_added_;
  Normalizer normalizer_;
  AddedTokens normalized_added_;
  PreTokenizer pre_tokenizer_;
  std::shared_ptr<const Subwords> subwords_;  // none for bytes
  Decoder decoder_;
  std::map<int32_t, AddedToken> added_;
  Ids start_tokens_;
  std::array<Template, 2> templates_{Template(1), Template{{{}, 0, 0}, {{}, 1, 1}}};  // for one text and for two
  std::optional<int32_t> end_token_;
  Json config_ = Json::object();
  std::string fingerprint_;
};

}  // namespace shardwise
