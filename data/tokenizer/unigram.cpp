#include "data/tokenizer/unigram.h"

#include <algorithm>
#include <cmath>

#include "data/tokenizer/trie.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// The tokenizers library reads a number's digits as an integer, and then divides by a power of ten. That is often one
// bit off, and the bit decides between cuts of equal score, such as those of "-------".
double score_as_read(double exact) {
  const std::string text = fmt::format("{}", std::abs(exact));
  const size_t point = text.find('.');
  if (point == std::string::npos || text.find('e') != std::string::npos) return exact;
  const auto digits = static_cast<double>(std::stoull(text.substr(0, point) + text.substr(point + 1)));
  return std::copysign(digits / std::pow(10.0, static_cast<double>(text.size() - point - 1)), exact);
}

class Unigram final : public Subwords {
 public:
  explicit Unigram(const Json& model)
      : Subwords(model.at("vocab")), byte_fallback_(option_in(model, "byte_fallback", false)) {
    std::vector<Trie::Entry> entries;
    for (const Json& entry : model.at("vocab").get_ref<const Json::array_t&>()) {
      entries.emplace_back(spellings()[scores_.size()], scores_.size());
      scores_.push_back(score_as_read(entry.at(1)));
    }
    if (scores_.empty()) refuse("its vocabulary is empty");
    tokens_ = Trie(std::move(entries));
    constexpr double penalty = 10;  // SentencePiece's
    unknown_score_ = std::ranges::min(scores_) - penalty;
    if (!model.value("unk_id", Json()).is_null()) unknown_ = read_token_id(model["unk_id"]);
    if (unknown_ >= std::ssize(scores_)) refuse("its unk_id lies outside its vocabulary");
  }

  void encode(std::string_view word, Ids& ids) const override {
    const std::vector<Route>& best = viterbi(word);
    thread_local std::vector<size_t> ends;
    ends.clear();
    // Unknown characters in a row count as one.
    for (size_t end = word.size(), later = 0; end > 0; later = std::exchange(end, best[end].start)) {
      if (later == 0 || best[end].id != unknown_ || best[later].id != unknown_) ends.push_back(end);
    }
    size_t start = 0;
    for (auto end = ends.rbegin(); end != ends.rend(); start = *end++) {
      const std::string_view text = word.substr(start, *end - start);
      const int32_t id = best[*end].id != unknown_ ? best[*end].id : id_of(text).value_or(-1);
      if (id < 0 && byte_fallback_ && append_byte_tokens(text, ids)) continue;
      if (std::max(id, unknown_) < 0) refuse("has {}, for which the tokenizer has no token.", shown(text));
      ids.push_back(id < 0 ? unknown_ : id);
    }
  }

 private:
  // The best way to cut a word up to some byte: its score, and its last token.
  struct Route {
    double score = 0;
    size_t start = SIZE_MAX;
    int32_t id = 0;
  };

  const std::vector<Route>& viterbi(std::string_view word) const {
    thread_local std::vector<Route> best;
    best.assign(word.size() + 1, {});
    for (std::string_view rest = word; !rest.empty();) {
      const size_t start = word.size() - rest.size();
      take_character(rest);
      const size_t character = word.size() - rest.size() - start;
      const auto offer = [&](size_t length, int32_t id, double score) {
        Route& route = best[start + length];
        if (route.start == SIZE_MAX || best[start].score + score > route.score)
          route = {best[start].score + score, start, id};
      };
      bool is_known = false;
      tokens_.for_prefixes(word.substr(start), [&](size_t length, int32_t id) {
        offer(length, id, scores_[id]);
        is_known = is_known || length == character;
      });
      if (!is_known) offer(character, unknown_, unknown_score_);
    }
    return best;
  }

  bool byte_fallback_;
  std::vector<double> scores_;
  Trie tokens_;
  double unknown_score_ = 0;
  int32_t unknown_ = -1;
};

}  // namespace

std::unique_ptr<Subwords> read_unigram(const Json& model) { return std::make_unique<Unigram>(model); }

}  // namespace shardwise
