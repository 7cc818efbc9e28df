// The "pre_tokenizer" of a tokenizer.json, which splits a text into the words that no token may span.
#pragma once

#include <forward_list>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/normalizer.h"

namespace shardwise {

struct WordList {
  struct Word {
    std::string_view text;
    TextPlace place;
  };

  // Adds a part of `whole`, unless that part is empty.
  void add(const Word& whole, std::string_view part) {
    if (!part.empty()) list.push_back({part, part.data() == whole.text.data() ? whole.place : TextPlace::inside});
  }
  // Returns the word with another text.
  Word rewritten(const Word& word, std::string text) { return {texts.emplace_front(std::move(text)), word.place}; }

  std::vector<Word> list{};
  std::forward_list<std::string> texts{};  // of those that a step has rewritten
};

class PreTokenizer {
 public:
  explicit PreTokenizer(const Json& description = {});

  // The words may point into `text`.
  WordList operator()(std::string_view text, TextPlace place) const;
  // Whether the last step, which spells a word's bytes as characters, is left to the caller. That saves it for the
  // words that a cache has.
  bool leaves_bytes() const { return leaves_bytes_; }

 private:
  void add(const Json& step);

  std::vector<std::function<void(const WordList::Word&, WordList&)>> steps_;
  bool leaves_bytes_ = false;
};

// Whether a Metaspace step puts a space before a text: "always", "first" or "never".
std::string prepend_scheme(const Json& metaspace);

}  // namespace shardwise
