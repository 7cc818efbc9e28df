// AdamW, as one fused kernel on either back end.
#pragma once

#include <memory>

#include "runtime/optimizer.h"

namespace shardwise {

struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;  // of matrices and tables
  bool decoupled = true;    // If false, the decay is added to the gradient, as in Adam.
  bool bias_correction = true;
};

std::shared_ptr<const Optimizer> make_adamw(const AdamSettings& settings = {});

}  // namespace shardwise
