// A set of strings with ids. One walk finds all of the strings that are prefixes of a text.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwise {

class Trie {
 public:
  using Entry = std::pair<std::string_view, int32_t>;

  // Of two equal strings, the one with the larger id counts.
  explicit Trie(std::vector<Entry> entries = {});

  // Calls found(length, id) for each string that `text` starts with, from the shortest on.
  template <class Found>
  void for_prefixes(std::string_view text, const Found& found) const {
    const Node* node = nodes_.data();
    for (size_t length = 1; length <= text.size(); ++length) {
      const void* child = std::memchr(bytes_.data() + node->first_child, text[length - 1], node->children);
      if (child == nullptr) return;
      node = &nodes_[static_cast<const char*>(child) - bytes_.data()];
      if (node->id >= 0) found(length, node->id);
    }
  }
  // The longest of them, as its length and id. The length is 0 if there is none.
  std::pair<size_t, int32_t> longest_prefix(std::string_view text) const;

 private:
  struct Node {
    int32_t first_child = 0;
    int32_t children = 0;
    int32_t id = -1;
  };

  std::vector<Node> nodes_;  // level by level, so that a node's children lie side by side
  std::vector<char> bytes_;  // that lead to each node
};

}  // namespace shardwise
