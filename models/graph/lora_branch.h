// The LoRA branch of a linear layer: narrow = scale x dropout(x) A', and y gets narrow B'.
//
// Fused projections each have their own A and B, as in PEFT. Their As lie one below the other and take one matrix
// multiplication, so they share one dropout mask. Each B takes its own.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/graph/node.h"
#include "runtime/tuning.h"

namespace shardwise {

struct ColumnRange {
  // An absent tensor stays absent.
  Tensor of(const Tensor& whole) const { return whole ? whole.column_range(first, count) : whole; }

  int64_t first = 0;
  int64_t count = 0;
};

class LoraBranch {
 public:
  // None if the tuning adapts none of the projections. Otherwise it declares A and B.
  static std::optional<LoraBranch> make(UnitTuner& tuner, NodeList& list, const std::vector<Projection>& projections,
                                        Value x, uint32_t dropout_site);

  // Of `narrow`: the rank times the adapted projections.
  int64_t width() const { return rank_ * std::ssize(adapted_); }

  // The multiply-adds of expand() for one token.
  int64_t expansion() const { return rank_ * outputs_; }

  // Appends the layer that makes `narrow`, and declares in the `linear` layer what expand() touches.
  void join(NodeList& list, Node& linear) const;
  // y = narrow B' + the optional residual.
  void expand(const Frame& f, const Tensor& y, const Tensor& residual) const;

  // Adds the steps for B's gradient and for that of `narrow`, and returns the latter.
  Value backward_to_narrow(Backward& b, Value dy) const;
  // The step for A's gradient, which reads x.
  Step down_gradient(Backward& b, Value narrow_gradient) const;
  // dx = this branch's term + the optional `earlier`.
  void backward_to_input(const Frame& f, const Tensor& dx, const Tensor& narrow_gradient, const Tensor& earlier) const;

 private:
  struct Adapted {
    ColumnRange in_y;
    ColumnRange in_narrow;
    int64_t first_row = 0;  // of its B

    Tensor rows_of(const Tensor& stacked) const { return stacked.row_range(first_row, in_y.count); }
  };

  size_t down_ = 0;  // the parameters A and B
  size_t up_ = 0;
  int64_t rank_ = 0;
  float scale_ = 1;
  int64_t inputs_ = 0;
  int64_t outputs_ = 0;  // of the adapted projections
  std::vector<Adapted> adapted_;
  std::vector<ColumnRange> others_;  // in y
  DropoutSite dropout_;
  Value x_;
  Value narrow_;
  Value dropped_;  // absent without dropout
};

}  // namespace shardwise
