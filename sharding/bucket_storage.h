// What one rank stores of a bucket for a whole run, and where. This is the one statement of ZeRO's partitioning: the
// plans, checkpoints and the planner's lower bound on memory all read it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "sharding/layout.h"
#include "sharding/strategy.h"

namespace shardwise {

// AdamW's states, by their names in a checkpoint.
constexpr std::string_view master_state = "master";
constexpr std::string_view first_moment_state = "first_moment";
constexpr std::string_view second_moment_state = "second_moment";

struct StoredArray {
  DType type = DType::fp32;
  int64_t count = 0;
  Space space = Space::device;

  int64_t bytes() const { return count * size_of(type); }
};

struct OptimizerState : StoredArray {
  std::string_view name{};
  bool is_weights = false;  // the rank's share of the weights serves as this state, so it takes no memory of its own
};

struct BucketStorage {
  StoredArray
      weights{};  // the whole bucket, or at stage 3 its part within the group. If it is quantised, the bytes of that
  bool replicated = false;  // the rank owns all that it holds, as others do: at stage 0, or if it is frozen
  int64_t owned = 0;        // the elements that this rank loads and updates: its shard, or all that it holds
  bool trained = false;
  std::vector<OptimizerState> states{};  // none unless it is trained
  StoredArray gradient{};                // its share of the sum, which lasts only from backward to the update
};

// By bucket.
std::vector<BucketStorage> storage_of(const Layout& layout, const Strategy& strategy, bool trained);

// The space that the most remote of these arrays lies in.
Space farthest_space(const BucketStorage& storage);

// Each name once.
std::vector<std::string_view> state_names(const std::vector<BucketStorage>& storage);

}  // namespace shardwise
