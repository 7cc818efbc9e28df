// What this copy of shardwise is made of.
#pragma once

#include <string>

namespace shardwise {

// Its first line is "shardwise VERSION".
std::string describe_build();

}  // namespace shardwise
