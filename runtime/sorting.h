// A stable sort. That of libstdc++ 12 calls a deprecated function, which newer versions of clang report.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardwise {

// By rising key_of(item). Items with equal keys keep their order.
template <class Item, class KeyOf>
void sort_stably(std::vector<Item>& items, const KeyOf& key_of) {
  std::vector<std::pair<std::invoke_result_t<KeyOf, const Item&>, size_t>> order;
  order.reserve(items.size());
  for (const Item& item : items) order.emplace_back(key_of(item), order.size());
  std::ranges::sort(order);
  std::vector<Item> sorted;
  sorted.reserve(items.size());
  for (const auto& [key, index] : order) sorted.push_back(std::move(items[index]));
  items = std::move(sorted);
}

}  // namespace shardwise
