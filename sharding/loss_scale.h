// The factor that keeps fp16 gradients in range, moved as DeepSpeed's dynamic loss scaler moves it.
#pragma once

#include <cstdint>

namespace shardwise {

struct LossScaling {
  double initial = 1;
  bool dynamic = false;
  int64_t window = 1000;   // clean steps between doublings
  int64_t hysteresis = 2;  // overflows before the first halving
  bool consecutive_hysteresis = false;
  double minimum = 1;
};

class LossScaler {
 public:
  explicit LossScaler(const LossScaling& settings)
      : settings_(settings), scale_(settings.initial), patience_(settings.hysteresis) {}

  double scale() const { return scale_; }

  void after_clean_step();
  // False if the scale should fall and is at its minimum.
  bool after_overflow();

 private:
  LossScaling settings_;
  double scale_;
  int64_t patience_;
  int64_t clean_steps_ = 0;
};

}  // namespace shardwise
