// The LoRA branch of a linear layer: narrow = scale x dropout(x) A', and y gets narrow B'.
//
// Fused projections each have their own A and B, as in PEFT. Their As lie one below the other, and their Bs are spread
// along the diagonal of a matrix in scratch memory. So the branch takes two matrix multiplications forward and four
// backward, however many projections there are. They share one dropout mask.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/graph/layer.h"
#include "models/tuning/tuning.h"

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
  static std::optional<LoraBranch> make(UnitTuner& tuner, LayerList& list, const std::vector<Projection>& projections,
                                        Value x, uint32_t dropout_site);

  // Of `narrow`: the rank times the adapted projections.
  int64_t width() const { return rank_ * std::ssize(adapted_); }

  // Appends the layer that makes `narrow`, and declares in the `linear` layer what expand() touches.
  void join(LayerList& list, Layer& linear) const;
  // y = narrow B' + the optional residual.
  void expand(const Frame& f, const Tensor& y, const Tensor& residual) const;

  // Adds the steps for B's gradient and for that of `narrow`, and returns the latter.
  Value backward_to_narrow(Backward& b, Value dy) const;
  // The step for A's gradient, which reads x.
  Step down_gradient(Backward& b, Value narrow_gradient) const;
  // dx = this branch's term + the optional `earlier`.
  void backward_to_input(const Frame& f, const Tensor& dx, const Tensor& narrow_gradient, const Tensor& earlier) const;

 private:
  // visit(a projection's rows in `stacked`, its block in `spread`)
  template <class Visit>
  void for_blocks(const Tensor& stacked, const Tensor& spread, const Visit& visit) const;
  // Each returns the tensor itself if there is no `scratch`, or nothing to drop.
  Tensor spread_up(const Frame& f, Value scratch) const;
  Tensor dropped_input(const Frame& f, Value scratch) const;
  void up_gradient(const Frame& f, const Tensor& dy, Value scratch) const;

  size_t down_ = 0;  // the parameters A and B
  size_t up_ = 0;
  int64_t rank_ = 0;
  float scale_ = 1;
  int64_t inputs_ = 0;
  int64_t outputs_ = 0;
  std::vector<ColumnRange> adapted_;  // within y
  DropoutSite dropout_;
  Value x_;
  Value narrow_;
  Value dropped_;  // absent without dropout
  Value spread_;   // absent if y is a single projection
};

}  // namespace shardwise
