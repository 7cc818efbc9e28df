#include "sharding/bucket_storage.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

// Assigns consecutive buckets to tiers, by the shares that the strategy offloads. A bucket goes to the tier that its
// middle element falls into. The first buckets get the fastest tier, since a step needs their weights first and
// finishes their gradients last.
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
                                      : StoredArray{strategy.precision.type, held, space},
          .replicated = replicated,
          .owned = replicated ? held : bucket.shard};
}

void add_optimizer_states(BucketStorage& storage, const std::vector<OptimizerState>& states, const Strategy& strategy,
                          Space space) {
  // State on the disk is updated on the host, so weights on the host can serve as its master weights too.
  const StoredArray& weights = storage.weights;
  const bool weights_are_master = weights.type == strategy.precision.master_type &&
                                  (weights.space == space || (weights.space == Space::host && space == Space::disk));
  storage.trained = true;
  storage.gradient = {strategy.precision.master_type, storage.owned, space};
  storage.states = {{storage.gradient, std::string(master_state), 1, weights_are_master}};
  for (const auto& [name, type, block] : states) {
    if (name.empty() || name.find_first_of("/@") != std::string::npos ||
        std::ranges::count(storage.states, name, &StoredState::name) > 0)
      refuse(R"(the optimizer has a state named "{}". Each needs a name of its own, without / or @.)", name);
    if (block < 1 || 64 % block != 0)
      refuse("the optimizer's state {} has blocks of {}, which does not divide 64.", name, block);
    if (type != DType::fp32 && type != DType::bf16 && type != DType::fp16 && type != DType::byte)
      refuse("the optimizer's state {} must be fp32, bf16, fp16 or bytes.", name);
    storage.states.push_back({{type, storage.owned / block, space}, name, block});
  }
}

}  // namespace

std::vector<BucketStorage> storage_of(const Model& model, const Layout& layout, const Strategy& strategy,
                                      const Optimizer* optimizer) {
  expect(strategy.stage == 3 || !strategy.offload.parameters, "parameters are offloaded at stage 3 only");
  int64_t elements = 0;
  int64_t trained_elements = 0;
  for (const Bucket& bucket : layout.buckets) {
    elements += bucket.elements;
    trained_elements += bucket.frozen ? 0 : bucket.elements;
  }
  Tiers of_weights(strategy.offload.parameters, strategy.offload.parameter_shares, elements);
  Tiers of_state(strategy.offload.optimizer, strategy.offload.optimizer_shares, trained_elements);
  std::vector<BucketStorage> storage;
  storage.reserve(layout.buckets.size());
  for (const Bucket& bucket : layout.buckets) {
    storage.push_back(stored_weights(bucket, strategy, of_weights.next(bucket.elements)));
    if (optimizer == nullptr || bucket.frozen) continue;
    std::vector<const Parameter*> parameters;
    parameters.reserve(bucket.entries.size());
    for (const Bucket::Entry& entry : bucket.entries) parameters.push_back(&model.parameters[entry.parameter]);
    add_optimizer_states(storage.back(), optimizer->states(parameters, strategy.precision.moment_type), strategy,
                         of_state.next(bucket.elements));
  }
  return storage;
}

Space farthest_space(const BucketStorage& storage) { return std::max(storage.weights.space, storage.gradient.space); }

std::vector<std::string> state_names(const std::vector<BucketStorage>& storage) {
  std::vector<std::string> names;
  for (const BucketStorage& bucket : storage) {
    for (const StoredState& state : bucket.states) {
      if (std::ranges::count(names, state.name) == 0) names.push_back(state.name);
    }
  }
  return names;
}

}  // namespace shardwise
