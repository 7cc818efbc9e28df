// Any key of a config as a flag, as in --learning_rate 1e-4.
#pragma once

#include <string>
#include <vector>

namespace shardwise {

// Turns those flags among a command's arguments into --set. `options` are the command's own, with their dashes.
std::vector<std::string> with_keys_as_assignments(const std::vector<std::string>& arguments,
                                                  const std::vector<std::string>& options);

// Refuses a flag that is not among `options`, and suggests the nearest of those, or of the keys if it `takes_keys`.
void check_flags(const std::vector<std::string>& arguments, std::vector<std::string> options, bool takes_keys);

}  // namespace shardwise
