#include "data/tokenizer/added_tokens.h"

#include "data/tokenizer/pattern.h"
#include "data/tokenizer/unicode.h"

namespace shardwise {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  static const Pattern word(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}])");
  size_t start = before.empty() ? 0 : before.size() - 1;
  while (start > 0 && is_continuation(before[start])) --start;
  std::string neighbours(before.substr(start));
  if (!after.empty()) append_character(neighbours, take_character(after));
  return word.occurs_in(neighbours);
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::vector<Trie::Entry> entries;
  for (const AddedToken& token : tokens_) {
    entries.emplace_back(token.text, entries.size());
    if (!token.text.empty()) first_bytes_.set(static_cast<unsigned char>(token.text.front()));
  }
  trie_ = Trie(std::move(entries));
}

std::vector<AddedTokens::Segment> AddedTokens::cut(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  for (size_t at = tokens_.empty() ? text.size() : 0; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
    const auto [length, index] = trie_.longest_prefix(text.substr(at));
    if (length == 0) continue;
    const AddedToken& token = tokens_[index];
    std::string_view before = text.substr(done, at - done);
    std::string_view after = text.substr(at + length);
    if (!token.single_word || !touches_word(text.substr(0, at), after)) {
      if (token.strips_left) before = without_trailing_space(before);
      if (token.strips_right) after = without_leading_space(after);
      if (!before.empty()) segments.push_back({before, -1});
      const size_t start = done + before.size();
      done = text.size() - after.size();
      segments.push_back({text.substr(start, done - start), token.id});
    }
    at = text.size() - after.size() - 1;
  }
  if (done < text.size()) segments.push_back({text.substr(done), -1});
  return segments;
}

}  // namespace shardwise
