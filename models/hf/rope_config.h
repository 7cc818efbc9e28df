// The keys of a config.json that describe rotary position embedding (RoPE).
#pragma once

#include <cstdint>

#include "models/hf/config_file.h"
#include "models/unit_graph.h"

namespace shardwise {

// Where a family keeps them in the form of transformers 4, and what their defaults are.
struct RopeKeys {
  const char* theta = "rope_theta";
  double usual_theta = 10000;
  const char* share = nullptr;  // of each head that is rotated; null in a family that rotates all of it
  double usual_share = 1;
  const char* layer_type = nullptr;  // for a family whose rope_parameters have a section for each
  bool takes_scaling = true;         // rope_scaling is about these layers
  bool is_phi = false;               // its only other type is longrope, also under the names "su" and "yarn"
  bool has_mrope = false;  // It has sections for the axes of an image, which on text all have the same position.
};

// Refuses any kind of RoPE that the kernels lack. It leaves the settings in `file` in the forms of both transformers 4
// and 5.
Rotation read_rotation(ConfigFile& file, int64_t head_size, int64_t context, const RopeKeys& keys = {});

}  // namespace shardwise
