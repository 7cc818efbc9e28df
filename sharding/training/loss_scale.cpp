#include "sharding/training/loss_scale.h"

#include <algorithm>

namespace shardwise {

void LossScaler::after_clean_step() {
  if (!settings_.dynamic) return;
  const bool doubles = state_.clean_steps > 0 && state_.clean_steps % settings_.window == 0;
  ++state_.clean_steps;
  if (doubles) state_.scale *= 2;
  if (doubles || settings_.consecutive_hysteresis) state_.hysteresis_left = settings_.hysteresis;
}

bool LossScaler::after_overflow() {
  if (!settings_.dynamic) return true;
  state_.clean_steps = 0;
  if (state_.hysteresis_left > 1) {
    --state_.hysteresis_left;
    return true;
  }
  if (state_.scale <= settings_.minimum) return false;
  state_.scale = std::max(state_.scale / 2, settings_.minimum);
  return true;
}

}  // namespace shardwise
