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

// How much of the optimizer's state, or of the parameters, an offload moves. Both are shares of all of it, and whole
// buckets move: the last ones to the disk, and those before them to the host.
struct OffloadShares {
  double offloaded = 1;
  double on_disk = 0;  // at most `offloaded`

  auto operator<=>(const OffloadShares&) const = default;
};

struct Strategy {
  int stage = 0;        // sharded: 1 the optimizer's state, 2 the gradients too, 3 the parameters too
  int shard_ranks = 0;  // gradients and parameters are sharded within groups of so many ranks; 0: over all
  DType type = DType::fp32;
  DType communication_type = DType::fp32;
  DType master_type = DType::fp32;  // of the master weights and the gradient sums
  DType moment_type = DType::fp32;  // bf16 only if those are
  bool tf32 = false;                // a GPU may round the factors of fp32 matrix multiplications
  AttentionKernel attention_kernel = AttentionKernel::own;

  int64_t sequence_length = 1;  // of the longest row
  int64_t micro_batch = 1;      // rows
  int64_t accumulation = 1;     // micro-batches per rank and step
  int64_t wave = 1;             // micro-batches that pass through a unit before the next unit is gathered

  bool reproducible = false;  // the same bits whatever else stands here, at one size of micro-batches and tiles
  bool tensor_fusion = true;
  bool offload_optimizer = false;
  bool offload_parameters = false;  // at stage 3
  bool offload_activations = false;
  std::vector<Recompute> recompute{};  // by block
  OffloadShares optimizer_shares{};    // these two count where their offload is on
  OffloadShares parameter_shares{};
  int64_t tile_tokens = 0;  // a block's MLP takes so many tokens at a time; 0: all
  bool save_in_background = false;

  // Elements in a staged copy. It bounds the staging memory.
  int64_t slice = int64_t{1} << 22;
  // The back end's value of Storage::efficient_rows.
  int64_t efficient_rows = Storage{}.efficient_rows;

  // With packing, a step's samples go into as few micro-batches of `token_budget` tokens as hold them. `micro_batch`
  // and `accumulation` are then those of a step of the longest rows, which is the worst case. packed() sets all four.
  int64_t token_budget = 0;
  int64_t packed_samples = 0;  // of a step, over all ranks
  RowLengths lengths{};        // only predictions of time use them

  bool operator==(const Strategy&) const = default;
  // The ranks over which gradients are sharded, and at stage 3 the parameters. Stages 0 and 1 have groups of one.
  int group_size(int ranks) const { return stage < 2 ? 1 : std::gcd(shard_ranks, ranks); }
  KernelChoices kernel_choices() const { return {.tf32 = tf32, .attention = attention_kernel}; }
  bool packs() const { return token_budget > 0; }
  int64_t micro_batch_tokens() const { return packs() ? token_budget : micro_batch * sequence_length; }
  int64_t batch_size(int ranks) const { return packs() ? packed_samples : micro_batch * accumulation * ranks; }
};

}  // namespace shardwise
