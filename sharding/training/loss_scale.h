// The loss scale, which keeps fp16 gradients in range. It changes as in DeepSpeed's dynamic loss scaler.
#pragma once

#include <cstdint>
#include <optional>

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
  struct State {
    double scale = 1;
    int64_t hysteresis_left = 0;  // overflows left before it halves
    int64_t clean_steps = 0;
  };

  // Only a dynamic scale has a state to go on from.
  explicit LossScaler(const LossScaling& settings, const std::optional<State>& state = {})
      : settings_(settings),
        state_(settings.dynamic && state ? *state : State{settings.initial, settings.hysteresis}) {}

  double scale() const { return state_.scale; }
  std::optional<State> state() const { return settings_.dynamic ? std::optional(state_) : std::nullopt; }

  void after_clean_step();
  // False if the scale should fall and is at its minimum.
  bool after_overflow();

 private:
  LossScaling settings_;
  State state_;
};

}  // namespace shardwise
