#include "runtime/collectives/tree.h"

#include <algorithm>

namespace shardwise {

std::vector<TreeLevel> tree_levels(int rank, int ranks) {
  std::vector<TreeLevel> levels;
  for (int length = 1; length < ranks || levels.empty(); length *= tree_fan_in) {
    const auto end_of = [&](int block) { return std::min(block + length, ranks); };  // only the last block is short
    const int place = rank % length;
    const int own_block = rank - place;
    const int first = rank - rank % (length * tree_fan_in);
    TreeLevel& level = levels.emplace_back(TreeLevel{.own = (own_block - first) / length});
    for (int block = first; block < std::min(first + length * tree_fan_in, ranks); block += length) {
      level.sources.push_back(block + place % (end_of(block) - block));
      if (block == own_block) continue;
      for (int target = block + place; target < end_of(block); target += end_of(own_block) - own_block)
        level.targets.push_back(target);
    }
  }
  return levels;
}

Round tree_round(const TreeLevel& level, const std::function<std::span<std::byte>(int)>& bytes_of) {
  Round round;
  for (const int target : level.targets) round.sends.emplace_back(target, bytes_of(level.own));
  for (int index = 0; index < std::ssize(level.sources); ++index) {
    if (index != level.own) round.receives.emplace_back(level.sources[index], bytes_of(index));
  }
  return round;
}

Round tree_round(const TreeLevel& level, const Tensor& rows) {
  return tree_round(level, [&](int index) { return std::span(rows.row(index), rows.row_range(index, 1).bytes()); });
}

}  // namespace shardwise
