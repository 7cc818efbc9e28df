#include "models/graph/graph_unit.h"

namespace shardwise {

const PassSchedule& GraphUnit::schedule(Phase phase, Recompute level) const {
  LazySchedule& lazy = schedules_.at(static_cast<size_t>(phase)).at(static_cast<size_t>(level));
  std::call_once(lazy.made, [&] { lazy.schedule = std::make_unique<PassSchedule>(list_, phase, level); });
  return *lazy.schedule;
}

void GraphUnit::run(Pass& pass) const {
  const PassSchedule& steps = schedule(pass.storage.phase, pass.storage.level);
  const Frame frame = steps.open_frame(pass);
  for (const Step& step : steps.steps()) step.call(frame);
}

}  // namespace shardwise
