// One pass through a list of layers at one recompute level: the steps that it runs, and where each value lives.
//
// With tiles, the layers after the last attention run on one tile of tokens after another, in both directions. In a
// block that is the MLP, with the projection and the norm before it. Values that live only there take a tile's memory.
#pragma once

#include <cstdint>
#include <vector>

#include "models/graph/node.h"

namespace shardwise {

// Values whose lives do not overlap share a slot of memory, which is as wide as the first of them.
struct SlotAssignment {
  std::vector<std::vector<Value>> scratch;
  std::vector<Value> in_result;  // those that use the result's memory, the result among them
};

// How the layers after the last attention take their tokens: all at once, in tiles, or only those that the head reads.
enum class Tail : uint8_t { whole, tiled, read };

class PassSchedule {
 public:
  PassSchedule(const NodeList& list, Phase phase, Recompute level, Tail tail = Tail::whole, bool on_tree = false);

  const std::vector<Step>& steps() const { return steps_; }
  double flops_per_token(int64_t row_length) const;
  double matmul_rows_per_token() const;

  // Carves the pass's memory, and returns a tensor for each value. The pass's own four tensors are left absent.
  std::vector<Tensor> carve(Storage& storage) const;
  Frame open_frame(Pass& pass) const;
  void run(Pass& pass) const;

 private:
  void write_backward(Recompute level, size_t first_tiled_node);
  void skip_unread_tokens(size_t first_node);
  void assign_slots();
  void run_tile(const Frame& whole, int64_t first, int64_t count) const;

  const NodeList& list_;
  Phase phase_;
  std::vector<ValueShape> shapes_;  // of the list's values, and then of those that backward adds
  std::vector<bool> is_tiled_;      // by value: it has rows for only one tile of tokens
  std::vector<Step> steps_;
  size_t tiles_begin_ = 0;  // the steps that run tile by tile
  size_t tiles_end_ = 0;
  std::vector<Value> kept_;  // from forward to backward
  Value partly_read_;
  Value output_gradient_;
  Value result_;  // forward's output, or backward's gradient of the input
  SlotAssignment slots_;
};

}  // namespace shardwise
