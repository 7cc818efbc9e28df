#include "data/tokenizer/bpe.h"

#include <algorithm>
#include <optional>
#include <span>

#include "runtime/error.h"

namespace shardwise {
namespace {

// None if it has a character that stands for no byte, as a special token may.
std::optional<std::string> bytes_spelt(std::string_view symbols, const StringMap<char>& bytes) {
  std::string text;
  while (!symbols.empty()) {
    const auto found = bytes.find(symbols.substr(0, symbols.front() >= 0 ? 1 : 2));
    if (found == bytes.end()) return std::nullopt;
    text += found->second;
    symbols.remove_prefix(found->first.size());
  }
  return text;
}

void check_options(const Json& model) {
  if (model.value("type", Json("BPE")) != "BPE" || !model.contains("merges")) {
    refuse("its model is {}", shown(model.value("type", Json("of another kind"))));
  }
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    const Json value = model.value(key, Json());
    if (!value.is_null() && value != Json("") && value != false && value != 0)
      refuse("its model has {} {}", key, shown(value));
  }
}

}  // namespace

std::vector<std::string> byte_symbols() {
  std::vector<std::string> symbols;
  int stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    const int point = printable ? byte : stand_in++;
    if (point < 128) {
      symbols.push_back({static_cast<char>(point)});
    } else {
      symbols.push_back({static_cast<char>(0xc0 | point >> 6), static_cast<char>(0x80 | (point & 0x3f))});
    }
  }
  return symbols;
}

Bpe::Bpe() {
  for (int byte = 0; byte < 256; ++byte) {
    tokens_.emplace_back(1, static_cast<char>(byte));
    byte_ids_[byte] = byte;
  }
}

Bpe::Bpe(const Json& model) {
  check_options(model);
  const std::vector<std::string> symbols = byte_symbols();
  StringMap<char> bytes;
  for (size_t byte = 0; byte < symbols.size(); ++byte) bytes[symbols[byte]] = static_cast<char>(byte);
  const bool whole_pieces = model.value("ignore_merges", Json()) == true;

  StringMap<int32_t> ids;
  for (const auto& [spelling, number] : model.at("vocab").get_ref<const Json::object_t&>()) {
    const int64_t id = as_integer(number).value_or(-1);
    if (id < 0 || id >= largest_vocabulary) refuse("its token {} has the id {}", shown(spelling), shown(number));
    ids[spelling] = static_cast<int32_t>(id);
    if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
    const std::optional<std::string> text = bytes_spelt(spelling, bytes);
    tokens_[id] = text.value_or(spelling);
    if (text && whole_pieces) whole_pieces_[*text] = static_cast<int32_t>(id);
  }

  const Json unknown = model.value("unk_token", Json());
  const auto stand_in = unknown.is_string() ? ids.find(unknown.get<std::string>()) : ids.end();
  for (size_t byte = 0; byte < symbols.size(); ++byte) {
    const auto found = ids.contains(symbols[byte]) ? ids.find(symbols[byte]) : stand_in;
    byte_ids_[byte] = found == ids.end() ? -1 : found->second;
    if (found != ids.end() && found == stand_in && model.value("fuse_unk", Json()) == true)
      refuse("its model has fuse_unk");
  }
  read_merges(model.at("merges"), ids);
}

void Bpe::read_merges(const Json& merges, const StringMap<int32_t>& ids) {
  merges_.reserve(merges.size());
  int32_t rank = 0;
  for (const Json& merge : merges.get_ref<const Json::array_t&>()) {
    std::string left = merge.is_string() ? merge : merge.at(0);
    const size_t space = merge.is_string() ? std::min(left.find(' '), left.size()) : left.size();
    const std::string right =
        merge.is_string() ? left.substr(std::min(space + 1, left.size())) : merge.at(1).get<std::string>();
    left.resize(space);
    const auto id_of = [&](const std::string& spelling) {
      const auto found = ids.find(spelling);
      if (found == ids.end()) refuse("its merge {} needs a token that the vocabulary lacks", shown(merge));
      return found->second;
    };
    merges_[key_of(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
}

// Joins the earliest-listed pair again and again, the leftmost first. With a heap, a long piece takes n log n.
void Bpe::encode(std::string_view piece, Ids& ids) const {
  if (const auto whole = whole_pieces_.find(piece); whole != whole_pieces_.end()) return ids.push_back(whole->second);
  const auto start = std::ssize(ids);
  for (const unsigned char byte : piece) {
    if (byte_ids_[byte] >= 0) ids.push_back(byte_ids_[byte]);
  }
  if (merges_.empty()) return;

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
  ids.erase(std::remove(ids.begin() + start, ids.end(), -1), ids.end());
}

}  // namespace shardwise
