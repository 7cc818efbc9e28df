// How all ranks combine something small, such as a step's totals, without a message between every pair of them.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/communicator.h"

namespace shardwise {

// Up to this many ranks exchange directly, in one level.
constexpr int tree_fan_in = 16;

// Before a level, each rank has the value of its block of consecutive ranks. After it, it has that of a block that is
// `tree_fan_in` times as long.
struct TreeLevel {
  std::vector<int> sources{};  // one rank of each block that is joined, in order. This rank stands for its own block
  int own = 0;                 // its index there
  std::vector<int> targets{};  // the ranks that have this one as a source
};

// All ranks have equally many levels, and at least one.
std::vector<TreeLevel> tree_levels(int rank, int ranks);

// bytes_of(index) is the memory for the value of a level's source. This rank's own is sent, and the others arrive.
Round tree_round(const TreeLevel& level, const std::function<std::span<std::byte>(int)>& bytes_of);
// The same with a row for each source.
Round tree_round(const TreeLevel& level, const Tensor& rows);

}  // namespace shardwise
