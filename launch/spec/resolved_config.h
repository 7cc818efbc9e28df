// A run's Settings written out as a config that repeats the run: with the values that the model, the data, the hardware
// and the planner have decided, and without the keys that the run has no use for.
#pragma once

#include <string>
#include <vector>

#include "launch/config/entry.h"

namespace shardwise {

struct ResolvedConfig {
  // Under the names that they were given by.
  std::vector<std::string> keys_without_effect() const;

  Json values;
  std::vector<Entry> without_effect;  // those that were stated
};

struct RunSpec;
ResolvedConfig resolve_config(const RunSpec& spec);

}  // namespace shardwise
