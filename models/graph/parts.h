// What a UnitGraph has collected so far.
#pragma once

#include <string>
#include <vector>

#include "models/graph/linear.h"

namespace shardwise {

struct UnitGraph::Parts {
  Value make(int64_t width, bool fp32 = false) {
    return list.make({width, fp32 ? std::optional(DType::fp32) : std::nullopt});
  }
  void note_dropout(const DropoutSite& site) { builder.unit.has_dropout |= site.probability > 0; }
  // For a value that a built-in layer takes.
  int64_t width_of(Value value) const;
  // The numbers of the parameters that have been declared since there were `first`.
  std::vector<size_t> parameters_since(size_t first) const;
  // Lets tuning replace the latest node, which `layer` has appended. The nodes that replace it cannot be tuned again.
  template <class TunableLayer>
  void offer_for_tuning(const TunableLayer& layer, std::vector<Projection> projections) {
    list.nodes.back().projections = std::move(projections);
    list.nodes.back().append_tuned = [layer](UnitTuner& tuner, NodeList& into, std::optional<Recompute> rebuilt_from) {
      layer.tuned(tuner, into).append_to(into, rebuilt_from);
    };
  }
  // Appends a node for QK-norm, for RoPE, or for both.
  Value change_queries_and_keys(Value qkv, const RopeOptions& options);

  UnitBuilder builder;
  NodeList list{};
  std::vector<Value> activated{};  // the outputs of activation() and gate()
  bool has_embedding = false;
  bool takes_prefix_trees = true;
  bool backward_reads_weights = false;
};

// Declares a norm's parameters, such that a fresh one multiplies by 1.
LayerNorm declare_norm(UnitBuilder& builder, const std::string& name, int64_t width, const NormOptions& options);

}  // namespace shardwise
