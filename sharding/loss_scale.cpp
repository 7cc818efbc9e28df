#include "sharding/loss_scale.h"

#include <algorithm>

namespace shardwise {

void LossScaler::after_clean_step() {
  if (!settings_.dynamic) return;
  const bool doubles = clean_steps_ > 0 && clean_steps_ % settings_.window == 0;
  ++clean_steps_;
  if (doubles) scale_ *= 2;
  if (doubles || settings_.consecutive_hysteresis) patience_ = settings_.hysteresis;
}

bool LossScaler::after_overflow() {
  if (!settings_.dynamic) return true;
  clean_steps_ = 0;
  if (patience_ > 1) {
    --patience_;
    return true;
  }
  if (scale_ <= settings_.minimum) return false;
  scale_ = std::max(scale_ / 2, settings_.minimum);
  return true;
}

}  // namespace shardwise
