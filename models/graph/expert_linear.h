// One linear layer of every expert, on rows that are sorted by expert. It is kept as a description, so that tuning can
// give it adapters, or quantise it.
#pragma once

#include <cstdint>
#include <optional>

#include "models/graph/node.h"

namespace shardwise {

struct ExpertLinear {
  // PEFT's adapter for a parameter of fused experts. A is [experts x rank, inputs], and B is [outputs, rank x experts].
  struct Adapter {
    size_t down = 0;  // the parameters A and B
    size_t up = 0;
    int64_t rank = 0;
    float scale = 1;
    Value narrow{};
    Value regrouped{};  // B as [experts x outputs, rank]
  };

  // Appends its layers, of which the last makes y.
  void append_to(NodeList& list, std::optional<Recompute> rebuilt_from) const;
  // It changes the unit's parameters, and makes the values that adapters and NF4 need.
  ExpertLinear tuned(UnitTuner& tuner, NodeList& list) const;

  Value x{};
  Value y{};
  Value offsets{};
  size_t weight = 0;  // [experts, outputs, inputs]
  Projection projection{};
  int64_t rows_per_token = 1;
  Value dequantized{};  // if the weight is in NF4: room for some of the experts
  std::optional<Adapter> adapter{};
};

}  // namespace shardwise
