// Everything that is needed to write one rank's plans. The plans' ops point into a Job, so it cannot be moved.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "runtime/collectives/team.h"
#include "runtime/kernels.h"
#include "runtime/model.h"
#include "sharding/bucket_storage.h"
#include "sharding/layout.h"
#include "sharding/strategy.h"

namespace shardwise {

// A job that only evaluates has no gradient or optimizer buffer in either space.
enum class Mode : uint8_t { train, evaluate };

struct JobContext {
  Mode mode() const { return optimizer ? Mode::train : Mode::evaluate; }

  std::shared_ptr<const Optimizer> optimizer{};  // null for a job that only evaluates
  int rank = 0;
  int ranks = 1;
  int64_t workspace_bytes = 0;  // what the back end's kernels ask for
  Hosts hosts{};
};

inline KernelNeeds kernel_needs(const Model& model, const Strategy& strategy) {
  const AttentionKind largest = model.largest_attention();
  return {strategy.batch.sequence_length, largest.head_size,       largest.heads,
          strategy.micro_batch_tokens(),  strategy.precision.type, largest.group,
          strategy.attention_kernel};
}

struct Job : JobContext {
  Job(const Model& its_model, Strategy its_strategy, const JobContext& context)
      : JobContext(context),
        model(its_model),
        strategy(std::move(its_strategy)),
        layout(lay_out(model, ranks, strategy.tensor_fusion, strategy.reproducible, optimizer.get(),
                       strategy.multiplies_nf4)),
        storage(storage_of(model, layout, strategy, optimizer.get())),
        teams(make_teams(hosts, rank, ranks, strategy.group_size(ranks))) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int64_t batch_size() const { return strategy.batch_size(ranks); }
  // Which shard of each bucket this rank updates and saves. On one host without groups, that is its rank.
  int slot() const { return teams.all.slot; }
  // The size of the sums of the model's loss terms.
  int64_t term_bytes() const { return std::ssize(model.terms) * int64_t{sizeof(ExactSum)}; }
  // What one rank saves in a checkpoint, with the padding.
  int64_t state_shard_bytes() const {
    int64_t bytes = 0;
    for (size_t index = 0; index < storage.size(); ++index) {
      for (const StoredState& state : storage[index].states)
        bytes += layout.buckets[index].shard / state.block * size_of(state.type);
    }
    return bytes;
  }

  const Model& model;
  const Strategy strategy;
  const Layout layout;
  const std::vector<BucketStorage> storage;  // by bucket
  const Teams teams;
};

}  // namespace shardwise
