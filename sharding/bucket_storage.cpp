#include "sharding/bucket_storage.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

BucketStorage bucket_storage(const Bucket& bucket, const Strategy& strategy, bool trained) {
  expect(strategy.stage == 3 || !strategy.offload_parameters, "parameters are offloaded at stage 3 only");
  const int64_t held = strategy.stage == 3 ? bucket.shard : bucket.elements;
  const Space space = strategy.offload_parameters ? Space::host : Space::device;
  const bool replicated = strategy.stage == 0 || (bucket.frozen && strategy.stage < 3);
  BucketStorage storage{.weights = bucket.quantized ? StoredArray{DType::byte, nf4_bytes(held), space}
                                                    : StoredArray{strategy.type, held, space},
                        .replicated = replicated,
                        .owned = replicated ? bucket.elements : bucket.shard,
                        .trained = trained && !bucket.frozen};
  if (!storage.trained) return storage;
  const StoredArray fp32_share{DType::fp32, storage.owned, strategy.optimizer_space()};
  const bool weights_are_master = storage.weights.type == fp32_share.type && storage.weights.space == fp32_share.space;
  storage.states = {{fp32_share, master_state, weights_are_master},
                    {fp32_share, first_moment_state},
                    {fp32_share, second_moment_state}};
  return storage;
}

}  // namespace

std::vector<BucketStorage> storage_of(const Layout& layout, const Strategy& strategy, bool trained) {
  std::vector<BucketStorage> storage;
  storage.reserve(layout.buckets.size());
  for (const Bucket& bucket : layout.buckets) storage.push_back(bucket_storage(bucket, strategy, trained));
  return storage;
}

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
