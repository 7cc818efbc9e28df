#include "data/tokenizer/subwords.h"

#include <algorithm>

#include "data/tokenizer/trie.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

class WordPiece final : public Subwords {
 public:
  explicit WordPiece(const Json& model)
      : Subwords(model.at("vocab")),
        unknown_(required_id(model.at("unk_token").get<std::string>())),
        longest_word_(option_in<int64_t>(model, "max_input_chars_per_word", 100)) {
    const auto prefix = option_in<std::string>(model, "continuing_subword_prefix", "##");
    std::vector<Trie::Entry> first;
    std::vector<Trie::Entry> later;
    for (int32_t id = 0; id < std::ssize(spellings()); ++id) {
      const std::string_view spelling = spellings()[id];
      if (spelling.empty()) continue;
      first.emplace_back(spelling, id);
      if (spelling.starts_with(prefix)) later.emplace_back(spelling.substr(prefix.size()), id);
    }
    first_ = Trie(std::move(first));
    later_ = Trie(std::move(later));
  }

  void encode(std::string_view word, Ids& ids) const override {
    if (std::ssize(word) - std::ranges::count_if(word, is_continuation) > longest_word_) return ids.push_back(unknown_);
    const size_t start = ids.size();
    for (const Trie* tokens = &first_; !word.empty(); tokens = &later_) {
      const auto [length, id] = tokens->longest_prefix(word);
      if (length == 0) {
        ids.resize(start);
        return ids.push_back(unknown_);
      }
      ids.push_back(id);
      word.remove_prefix(length);
    }
  }

 private:
  int32_t unknown_;
  int64_t longest_word_;
  Trie first_;
  Trie later_;
};

class WordLevel final : public Subwords {
 public:
  explicit WordLevel(const Json& model) : Subwords(model.at("vocab")), unknown_(model.at("unk_token")) {}

  void encode(std::string_view word, Ids& ids) const override {
    const std::optional<int32_t> id = id_of(word) ? id_of(word) : id_of(unknown_);
    if (!id) refuse("has the word {}, for which the tokenizer has no token.", shown(word));
    ids.push_back(*id);
  }

 private:
  std::string unknown_;
};

}  // namespace

int32_t read_token_id(const Json& value) {
  const int64_t id = as_integer(value).value_or(-1);
  if (id < 0 || id >= largest_vocabulary) refuse("it has a token with the id {}", shown(value));
  return static_cast<int32_t>(id);
}

Subwords::Subwords(const Json& vocabulary) : count_(std::ssize(vocabulary)) {
  ids_.reserve(count_);
  if (vocabulary.is_array()) {
    for (const Json& entry : vocabulary) {
      const auto id = static_cast<int32_t>(spellings_.size());
      ids_[spellings_.emplace_back(entry.at(0))] = id;
    }
  } else {
    for (const auto& [spelling, number] : vocabulary.get_ref<const Json::object_t&>()) {
      const int32_t id = read_token_id(number);
      if (id >= std::ssize(spellings_)) spellings_.resize(id + 1);
      ids_[spellings_[id] = spelling] = id;
    }
  }
}

std::optional<int32_t> Subwords::id_of(std::string_view spelling) const {
  const auto found = ids_.find(spelling);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

int32_t Subwords::required_id(std::string_view spelling) const {
  const std::optional<int32_t> id = id_of(spelling);
  if (!id) refuse("it needs the token {}, which its vocabulary lacks", shown(spelling));
  return *id;
}

bool Subwords::append_byte_tokens(std::string_view text, Ids& ids) const {
  const size_t start = ids.size();
  for (const unsigned char byte : text) {
    ids.push_back(id_of(fmt::format("<0x{:02X}>", byte)).value_or(-1));
    if (ids.back() >= 0) continue;
    ids.resize(start);
    return false;
  }
  return true;
}

std::unique_ptr<Subwords> read_word_piece(const Json& model) { return std::make_unique<WordPiece>(model); }
std::unique_ptr<Subwords> read_word_level(const Json& model) { return std::make_unique<WordLevel>(model); }

}  // namespace shardwise
