#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <bitset>
#include <span>

#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr std::string_view space_mark = "▁";  // SentencePiece's

class Bpe final : public Subwords {
 public:
  explicit Bpe(const Json& model);

  void encode(std::string_view word, Ids& ids) const override {
    if (const auto whole = ignore_merges_ ? id_of(word) : std::nullopt) return ids.push_back(*whole);
    const size_t start = ids.size();
    append_characters(word, ids);
    join_pairs(ids, start);
  }
  size_t first_part(std::string_view word) const override;

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  static uint64_t key_of(int32_t left, int32_t right) { return static_cast<uint64_t>(left) << 32 | right; }
  void read_merge(const std::string& left, const std::string& right, int32_t rank);
  void append_characters(std::string_view word, Ids& ids) const;
  void join_pairs(Ids& ids, size_t start) const;

  std::string prefix_;  // of each character but a word's first
  std::string suffix_;  // of its last
  std::optional<std::string> unknown_;
  bool fuse_unknown_;
  bool byte_fallback_;
  bool ignore_merges_;  // for a word that is a token
  Ids character_ids_;   // by code point, or -1
  std::unordered_map<uint64_t, Merge> merges_;
  std::bitset<256> joins_space_;  // the bytes that some merge joins to a space behind them
};

Bpe::Bpe(const Json& model)
    : Subwords(model.at("vocab")),
      prefix_(option_in<std::string>(model, "continuing_subword_prefix", "")),
      suffix_(option_in<std::string>(model, "end_of_word_suffix", "")),
      fuse_unknown_(option_in(model, "fuse_unk", false)),
      byte_fallback_(option_in(model, "byte_fallback", false)),
      ignore_merges_(option_in(model, "ignore_merges", false)) {
  if (option_in(model, "dropout", 0.0) != 0) refuse("its model has dropout, which gives other ids each time");
  if (model.value("unk_token", Json()).is_string()) unknown_ = model["unk_token"].get<std::string>();
  for (std::string_view spelling : spellings()) {
    const std::string_view whole = spelling;
    const int32_t point = spelling.empty() ? -1 : take_character(spelling);
    if (point < 0 || !spelling.empty()) continue;
    if (point >= std::ssize(character_ids_)) character_ids_.resize(point + 1, -1);
    character_ids_[point] = required_id(whole);
  }
  if (ignore_merges_ || !prefix_.empty() || !suffix_.empty() || !id_of(space_mark)) joins_space_.set();

  merges_.reserve(model.at("merges").size());
  int32_t rank = 0;
  for (const Json& merge : model.at("merges").get_ref<const Json::array_t&>()) {
    if (merge.is_array()) {
      read_merge(merge.at(0), merge.at(1), rank++);
    } else if (const auto& pair = merge.get_ref<const std::string&>(); !pair.starts_with("#version")) {
      read_merge(pair.substr(0, pair.find(' ')), pair.substr(pair.find(' ') + 1), rank++);
    }
  }
}

void Bpe::read_merge(const std::string& left, const std::string& right, int32_t rank) {
  const int32_t joined = required_id(left + right.substr(std::min(prefix_.size(), right.size())));
  merges_[key_of(required_id(left), required_id(right))] = {rank, joined};
  if (!right.starts_with(space_mark)) return;
  // A token such as <0x0A> or <unk> stands for other bytes than it is spelt with.
  if (left.empty() || left == unknown_ || left.find("<0x") != std::string::npos) return void(joins_space_.set());
  joins_space_.set(static_cast<unsigned char>(left.back()));
}

// A tokenizer in the manner of Llama 2 does not split a text into words, but hardly any of its tokens spans two.
size_t Bpe::first_part(std::string_view word) const {
  if (joins_space_.all()) return word.size();
  size_t at = word.find(space_mark, 1);
  while (at < word.size() && joins_space_[static_cast<unsigned char>(word[at - 1])]) at = word.find(space_mark, at + 1);
  return std::min(at, word.size());
}

// As in the tokenizers library, a character is dropped if it has no token and the model has no unk_token.
void Bpe::append_characters(std::string_view word, Ids& ids) const {
  int32_t waiting = -1;  // the token for unknown characters, once there has been one
  const auto flush = [&] {
    if (waiting >= 0) ids.push_back(std::exchange(waiting, -1));
  };
  std::string marked;
  for (std::string_view rest = word; !rest.empty();) {
    std::string_view symbol = rest;
    const int32_t point = take_character(rest);
    symbol.remove_suffix(rest.size());
    int32_t id = point < std::ssize(character_ids_) ? character_ids_[point] : -1;
    if (!prefix_.empty() || !suffix_.empty()) {
      symbol = marked =
          fmt::format("{}{}{}", symbol.data() == word.data() ? "" : prefix_, symbol, rest.empty() ? suffix_ : "");
      id = id_of(symbol).value_or(-1);
    }
    if (id >= 0) {
      flush();
      ids.push_back(id);
    } else if (!(byte_fallback_ && append_byte_tokens(symbol, ids)) && unknown_) {
      if (!fuse_unknown_) flush();
      waiting = id_of(*unknown_).value_or(-1);
      if (waiting < 0) refuse("has {}, for which the tokenizer has no token.", shown(symbol));
    }
  }
  flush();
}

// Joins the earliest-listed pair again and again, the leftmost first. With a heap, a long word takes n log n.
void Bpe::join_pairs(Ids& ids, size_t start) const {
  const std::span symbols = std::span(ids).subspan(start);  // -1 once joined to the one before
  const auto end = static_cast<int32_t>(symbols.size());
  struct Link {
    int32_t previous, next;
  };
  thread_local std::vector<Link> links;
  thread_local std::vector<std::pair<int32_t, int32_t>> heap;  // rank, and the left symbol
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left] < 0 || links[left].next == end) return nullptr;
    const auto found = merges_.find(key_of(symbols[left], symbols[links[left].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](int32_t left) {
    const Merge* merge = merge_at(left);
    if (merge == nullptr) return;
    heap.emplace_back(merge->rank, left);
    std::ranges::push_heap(heap, std::greater{});
  };
  links.resize(end);
  for (int32_t at = 0; at < end; ++at) links[at] = {at - 1, at + 1};
  for (int32_t at = 0; at < end; ++at) offer(at);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater{});
    const auto [rank, left] = heap.back();
    heap.pop_back();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // one of the two has been joined since
    const int32_t right = links[left].next;
    symbols[left] = merge->id;
    symbols[right] = -1;
    links[left].next = links[right].next;
    if (links[left].next < end) links[links[left].next].previous = left;
    offer(links[left].previous);
    offer(left);
  }
  ids.erase(std::remove(ids.begin() + static_cast<ptrdiff_t>(start), ids.end(), -1), ids.end());
}

}  // namespace

std::unique_ptr<Subwords> read_bpe(const Json& model) { return std::make_unique<Bpe>(model); }

}  // namespace shardwise
