// The unit graph's linear layer: y = added + scale * dropout(x W + bias + the LoRA branch). It is kept as a
// description, so that tuning can take it apart and give it adapters.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/graph/lora_branch.h"
#include "models/layers.h"

namespace shardwise {

struct LinearLayer {
  // One matrix multiplication, for some of y's columns. There are several only where fused projections differ in what
  // is frozen or quantised.
  struct Piece {
    Linear linear;
    ColumnRange columns;
  };

  // Appends its layers, of which the last makes y.
  void append_to(NodeList& list, std::optional<Recompute> rebuilt_from) const;
  // It changes the unit's parameters, and makes the values that adapters need.
  LinearLayer tuned(UnitTuner& tuner, NodeList& list) const;

  Value x{};
  Value y{};
  Value added{};
  DropoutSite dropout{};
  float scale = 1;
  bool follows_activation = false;
  int64_t inputs = 0;
  int64_t outputs = 0;
  std::vector<Piece> pieces{};
  std::vector<Projection> projections{};  // side by side in y
  std::optional<LoraBranch> lora{};
};

}  // namespace shardwise
