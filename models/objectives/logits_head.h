// What the heads of next-token prediction and of DPO share: a norm, the logits, and cross-entropy against the input
// "targets". Only the tokens that have a target go through it, a chunk at a time, so that the logits are never whole.
#pragma once

#include <optional>

#include "models/layers.h"
#include "runtime/objective.h"
#include "runtime/tuning.h"

namespace shardwise {

constexpr const char* targets_name = "targets";

struct LogitsShape {
  std::optional<LayerNorm> norm{};
  int64_t width = 0;
  int64_t vocabulary = 0;
  LogitOptions options{};
  int backward_matmuls = 3;  // one for the logits, and one each for the gradients of the table and the states if needed
};

// The targets of a micro-batch, in their order. Entries with no_target pad the list to a multiple of 8.
struct TargetList {
  static constexpr size_t tensors = 5;

  // Takes the first of Head::carve_prepared's tensors. With `merges`, one entry serves all copies of a distinct token
  // that have the same target as the first.
  static std::vector<Tensor> carve(Carver& memory, const MicroBatchSize& size, bool merges);
  // There is no list where the batch has no prepared tensors.
  explicit TargetList(const MicroBatch& batch);
  explicit operator bool() const { return static_cast<bool>(tokens); }
  // On the host.
  void fill(const MicroBatch& batch) const;

  Tensor tokens;     // [entries, 1] int32: rows of the head's input
  Tensor targets;    // [entries, 1] int32
  RowSums by_token;  // the entries of each row of the input
  Tensor counts;     // [entries, 1] fp32: the targets that each stands for. Absent unless any are merged
};

class LogitsHead : public Head, public Tunable {
 public:
  LogitsHead(Traits traits, const LogitsShape& shape);

  const LogitsShape& shape() const { return shape_; }

  int64_t table_rows_multiple() const override;
  int64_t chunked_bytes_per_token() const override { return shape_.vocabulary * size_of(DType::fp32); }
  bool may_pick_rows() const override { return true; }
  Picks picks(const MicroBatch& batch) const override {
    const TargetList list(batch);
    return {list.tokens.rows, list.by_token.offsets};
  }
  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override;

 protected:
  // The logits stay in fp32: a trained model's lie near 100, where bf16 has steps of a half.
  struct Tensors {
    Tensor picked, statistics, normed, losses;  // [entries, ...]
    Tensor logits;                              // [chunk, padded vocabulary]
    Tensor capped_logits;                       // of the same shape, and only with soft-capping
  };
  // Consecutive entries, of at most Tensors::logits' rows.
  struct Chunk {
    int64_t first, count;
  };

  // For Tunable::tuned. It unties the table if need be.
  LogitsShape tuned_shape(UnitTuner& tuner) const;
  Tensors carve(Storage& storage) const;

  // Returns the input's row for each entry.
  static Tensor pick_targets(Pass& pass, const Tensors& t);
  void normalize(Pass& pass, const Tensors& t, const Tensor& in) const;
  // With soft-capping, `products` are left with the argument of tanh. Without, they are the logits' own memory.
  void to_logits(LayerKernels& kernels, const Tensor& logits, const Tensor& products, const Tensor& states,
                 const Tensor& table) const;
  // Writes a chunk's losses. With a `weight`, it returns the logits' gradient for losses of that weight.
  Tensor to_losses(Pass& pass, const Tensors& t, Chunk chunk, std::optional<float> weight) const;
  // Adds to the table's gradient, and turns the chunk of `normed` into its own gradient. The optional `factors`, one
  // for each entry of the chunk, scale the logits' gradient.
  static void from_logits(Pass& pass, const Tensors& t, Chunk chunk, const Tensor& gradient,
                          const Tensor& factors = {});
  // After the last chunk.
  void to_input_gradient(Pass& pass, const Tensors& t, const Tensor& in) const;

 private:
  LogitsShape shape_;
};

}  // namespace shardwise
