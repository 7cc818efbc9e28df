// What is legal in a run, but probably a mistake.
#pragma once

#include <string>
#include <vector>

#include "launch/spec/run_spec.h"

namespace shardwise {

std::vector<std::string> warnings_about(const RunSpec& spec);

}  // namespace shardwise
