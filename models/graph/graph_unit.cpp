#include "models/graph/graph_unit.h"

namespace shardwise {

const PassSchedule& GraphUnit::schedule(Phase phase, Recompute level, Tail tail, bool on_tree) const {
  LazySchedule& lazy = schedules_.at(static_cast<size_t>(phase))
                           .at(static_cast<size_t>(level))
                           .at(2 * static_cast<size_t>(tail) + (on_tree ? 1 : 0));
  std::call_once(lazy.made,
                 [&] { lazy.schedule = std::make_unique<PassSchedule>(list_, phase, level, tail, on_tree); });
  return *lazy.schedule;
}

std::vector<Projection> GraphUnit::projections() const {
  std::vector<Projection> all;
  for (const Node& node : list_.nodes) all.insert(all.end(), node.projections.begin(), node.projections.end());
  return all;
}

std::shared_ptr<const Unit> GraphUnit::tuned(UnitTuner& tuner) const {
  NodeList list{.shapes = list_.shapes,
                .input = list_.input,
                .output = list_.output,
                .wants_input_gradient = tuner.wants_input_gradient};
  for (const Node& node : list_.nodes) {
    if (node.append_tuned) {
      node.append_tuned(tuner, list, node.rebuilt_from);
      list.nodes.back().projections = node.projections;
    } else {
      list.nodes.push_back(node);
    }
  }
  for (size_t slot = 0; slot < tuner.unit.parameters.size(); ++slot) {
    if (tuner.parameter(slot).frozen) list.frozen.insert(slot);
  }
  return std::make_shared<GraphUnit>(tuner.unit, std::move(list));
}

}  // namespace shardwise
