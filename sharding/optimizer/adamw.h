// AdamW, as one fused kernel on either back end, with its moments in fp32, in bf16 or in 8 bits.
#pragma once

#include <memory>

#include "sharding/optimizer/parameter_groups.h"
#include "sharding/schedule/weights_io.h"

namespace shardwise {

struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;  // of matrices and tables
  bool decoupled = true;    // If false, the decay is added to the gradient, as in Adam.
  bool bias_correction = true;
  bool has_8_bits = false;  // Then the parts of a fused parameter can differ in `by_tensor` only at multiples of 64.
  double lr_factor = 1;
  std::map<std::string, ParameterGroups::Values> by_tensor{};
};

std::shared_ptr<const Optimizer> make_adamw(const AdamSettings& settings = {});

// Whether one list has the names of AdamW's states in 8 bits, and the other those of its plain states.
bool differ_in_moment_size(const std::vector<std::string>& one, const std::vector<std::string>& other);
// Reads states of either size from a checkpoint that has the other.
StateReader with_resized_moments(StateReader stored, std::vector<Parameter> parameters);

}  // namespace shardwise
