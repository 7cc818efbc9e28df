// How a step is carried out. Precision and batch size aside, nothing here changes its result beyond rounding.
#pragma once

#include <compare>
#include <cstdint>
#include <numeric>
#include <vector>

#include "runtime/device.h"
#include "runtime/model.h"
#include "runtime/row_lengths.h"
#include "runtime/tensor.h"

namespace shardwise {

struct Precision {
  DType type = DType::fp32;  // of the weights and the activations
  DType communication_type = DType::fp32;
  DType master_type = DType::fp32;  // of the master weights and the gradient sums
  DType moment_type = DType::fp32;  // of the optimizer's states. It is bf16 only if master_type is
  bool tf32 = false;                // Matrix multiplications may round their factors to about 11 bits.

  bool operator==(const Precision&) const = default;
};

// How a rank's samples of one step are divided.
struct Batching {
  int64_t sequence_length = 1;  // of the longest sample
  int64_t micro_batch = 1;      // samples
  int64_t accumulation = 1;     // micro-batches per rank and step
  int64_t wave = 1;             // micro-batches that pass through a unit before the next unit is gathered

  // With packing, a step's samples go into as few micro-batches of `token_budget` tokens as hold them. `micro_batch`
  // and `accumulation` then describe the worst case, which is a step of the longest samples. Set them with packed().
  int64_t token_budget = 0;
  int64_t packed_samples = 0;  // of a step, over all ranks
  RowLengths lengths{};        // only for predictions of time

  bool operator==(const Batching&) const = default;
};

// How much of the optimizer's state, or of the parameters, an offload moves. Both numbers are shares of the whole.
// Whole buckets move: the last ones to the disk, and those before them to the host.
struct OffloadShares {
  double offloaded = 1;
  double on_disk = 0;  // at most `offloaded`

  auto operator<=>(const OffloadShares&) const = default;
};

struct Offload {
  bool optimizer = false;
  bool parameters = false;  // only at stage 3
  bool activations = false;
  OffloadShares optimizer_shares{};  // It counts only if `optimizer` is on.
  OffloadShares parameter_shares{};  // It counts only if `parameters` is on.

  auto operator<=>(const Offload&) const = default;
};

struct Strategy {
  // Sharding.
  int stage = 0;        // 1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too.
  int shard_ranks = 0;  // Gradients and parameters are sharded within groups of this size. 0 means all ranks.
  bool tensor_fusion = true;
  bool reproducible =
      false;  // The bits depend on nothing here but the precision and the sizes of micro-batch and tile.

  Precision precision{};
  Batching batch{};
  Offload offload{};

  // Activation memory.
  std::vector<Recompute> recompute{};  // by block
  int64_t tile_tokens = 0;             // A block's MLP takes this many tokens at a time. 0 means all.

  bool shares_prefixes = false;  // The common start of a micro-batch's rows is computed once.

  // The back end.
  AttentionKernel attention_kernel = AttentionKernel::own;
  int64_t efficient_rows = Storage{}.efficient_rows;
  bool multiplies_nf4 = false;       // as in Storage
  int64_t slice = int64_t{1} << 22;  // the elements in one staged copy, which bounds the staging memory

  bool save_in_background = false;

  bool operator==(const Strategy&) const = default;
  // The ranks over which gradients are sharded, and at stage 3 the parameters. Stages 0 and 1 have groups of one.
  int group_size(int ranks) const { return stage < 2 ? 1 : std::gcd(shard_ranks, ranks); }
  KernelChoices kernel_choices() const { return {.tf32 = precision.tf32, .attention = attention_kernel}; }
  bool packs() const { return batch.token_budget > 0; }
  int64_t micro_batch_tokens() const {
    return packs() ? batch.token_budget : batch.micro_batch * batch.sequence_length;
  }
  int64_t batch_size(int ranks) const {
    return packs() ? batch.packed_samples : batch.micro_batch * batch.accumulation * ranks;
  }
};

}  // namespace shardwise
