// What one rank stores of each bucket for a whole run, and in which tier. This is the one place that states ZeRO's
// partitioning. The plans, the checkpoints and the planner's lower bound on memory all read it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "runtime/optimizer.h"
#include "sharding/layout.h"
#include "sharding/strategy.h"

namespace shardwise {

// The name of the master weights in a checkpoint.
constexpr std::string_view master_state = "master";

struct StoredArray {
  DType type = DType::fp32;
  int64_t count = 0;
  Space space = Space::device;

  int64_t bytes() const { return count * size_of(type); }
};

// The master weights, or one of the optimizer's states.
struct StoredState : StoredArray {
  std::string name{};
  int64_t block = 1;        // as in OptimizerState
  bool is_weights = false;  // True for master weights that are the weights themselves, and so take no extra memory.
};

struct BucketStorage {
  // The whole bucket, or at stage 3 this rank's part within its group. A quantised bucket counts bytes.
  StoredArray weights{};
  // True at stage 0 and for a frozen bucket, where a rank loads and updates all the weights that it holds.
  bool replicated = false;
  int64_t owned = 0;  // the number of elements that this rank loads and updates
  bool trained = false;
  std::vector<StoredState> states{};  // the master weights, and then the optimizer's states. Empty unless trained
  StoredArray gradient{};  // this rank's part of the reduced gradient, which lives from backward to the update
};

// Returns the storage of each bucket. Without an `optimizer`, nothing is trained.
std::vector<BucketStorage> storage_of(const Model& model, const Layout& layout, const Strategy& strategy,
                                      const Optimizer* optimizer);

// The slowest tier that holds any of the bucket's arrays.
Space farthest_space(const BucketStorage& storage);

// The names of the states of all buckets, each once.
std::vector<std::string> state_names(const std::vector<BucketStorage>& storage);

}  // namespace shardwise
