#include "sharding/bucket_storage.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

// Hands out the spaces of consecutive buckets. One goes where its middle falls. The first stay nearest, since a step
// needs them first and finishes their gradients last.
class Tiers {
 public:
  Tiers(bool offloads, const OffloadShares& shares, int64_t elements)
      : shares_(offloads ? shares : OffloadShares{0, 0}), all_(elements), left_(elements) {}

  Space next(int64_t elements) {
    left_ -= elements;
    const int64_t middle = left_ + elements / 2;
    const double from_end = static_cast<double>(middle) / static_cast<double>(all_);
    if (from_end < shares_.on_disk) return Space::disk;
    return from_end < shares_.offloaded ? Space::host : Space::device;
  }

 private:
  OffloadShares shares_;
  int64_t all_;
  int64_t left_;
};

BucketStorage stored_weights(const Bucket& bucket, const Strategy& strategy, Space space) {
  const auto ranks = static_cast<int>(bucket.elements / bucket.shard);
  const int64_t held = bucket.elements / (strategy.stage == 3 ? strategy.group_size(ranks) : 1);
  const bool replicated = strategy.stage == 0 || bucket.frozen;
  return {.weights = bucket.quantized ? StoredArray{DType::byte, nf4_bytes(held), space}
                                      : StoredArray{strategy.type, held, space},
          .replicated = replicated,
          .owned = replicated ? held : bucket.shard};
}

void add_optimizer_state(BucketStorage& storage, const Strategy& strategy, Space space) {
  // State on the disk is updated on the host, and so can do with master weights that lie there.
  const StoredArray& weights = storage.weights;
  const bool weights_are_master = weights.type == strategy.master_type &&
                                  (weights.space == space || (weights.space == Space::host && space == Space::disk));
  const StoredArray moment{strategy.moment_type, storage.owned, space};
  storage.trained = true;
  storage.gradient = {strategy.master_type, storage.owned, space};
  storage.states = {{storage.gradient, master_state, weights_are_master},
                    {moment, first_moment_state},
                    {moment, second_moment_state}};
}

}  // namespace

std::vector<BucketStorage> storage_of(const Layout& layout, const Strategy& strategy, bool trained) {
  expect(strategy.stage == 3 || !strategy.offload_parameters, "parameters are offloaded at stage 3 only");
  int64_t elements = 0;
  int64_t trained_elements = 0;
  for (const Bucket& bucket : layout.buckets) {
    elements += bucket.elements;
    trained_elements += bucket.frozen ? 0 : bucket.elements;
  }
  Tiers of_weights(strategy.offload_parameters, strategy.parameter_shares, elements);
  Tiers of_state(strategy.offload_optimizer, strategy.optimizer_shares, trained_elements);
  std::vector<BucketStorage> storage;
  storage.reserve(layout.buckets.size());
  for (const Bucket& bucket : layout.buckets) {
    storage.push_back(stored_weights(bucket, strategy, of_weights.next(bucket.elements)));
    if (trained && !bucket.frozen) add_optimizer_state(storage.back(), strategy, of_state.next(bucket.elements));
  }
  return storage;
}

Space farthest_space(const BucketStorage& storage) { return std::max(storage.weights.space, storage.gradient.space); }

std::vector<std::string_view> state_names(const std::vector<BucketStorage>& storage) {
  std::vector<std::string_view> names;
  for (const BucketStorage& bucket : storage) {
    for (const OptimizerState& state : bucket.states) {
      if (std::ranges::count(names, state.name) == 0) names.push_back(state.name);
    }
  }
  return names;
}

}  // namespace shardwise
