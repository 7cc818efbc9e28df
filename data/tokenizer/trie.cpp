#include "data/tokenizer/trie.h"

#include <algorithm>
#include <deque>
#include <span>

namespace shardwise {

Trie::Trie(std::vector<Entry> entries) : nodes_(1), bytes_(1) {
  std::ranges::sort(entries);
  // For each node that has no children yet: the entries that pass through it, and its depth.
  std::deque<std::pair<std::span<const Entry>, size_t>> waiting{{entries, 0}};
  for (size_t index = 0; !waiting.empty(); ++index, waiting.pop_front()) {
    auto [below, depth] = waiting.front();
    for (; !below.empty() && below.front().first.size() == depth; below = below.subspan(1))
      nodes_[index].id = below.front().second;
    nodes_[index].first_child = static_cast<int32_t>(nodes_.size());
    while (!below.empty()) {
      const char byte = below.front().first[depth];
      size_t count = 1;
      while (count < below.size() && below[count].first[depth] == byte) ++count;
      waiting.emplace_back(below.first(count), depth + 1);
      below = below.subspan(count);
      nodes_.emplace_back();
      bytes_.push_back(byte);
      ++nodes_[index].children;
    }
  }
}

std::pair<size_t, int32_t> Trie::longest_prefix(std::string_view text) const {
  std::pair<size_t, int32_t> longest{0, -1};
  for_prefixes(text, [&](size_t length, int32_t id) { longest = {length, id}; });
  return longest;
}

}  // namespace shardwise
