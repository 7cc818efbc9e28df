// The third stage from configs to Settings: the sources are laid over each other, so that a later one wins under any
// spelling.
#pragma once

#include <vector>

#include "launch/config/entry.h"
#include "launch/config/sources.h"

namespace shardwise {

// A file that `deepspeed` names lies beneath all sources. As in the Trainer, the other files only fill in what it
// leaves open. It refuses, in one message, every key that is unknown or has a value that it does not take.
Entries merge(const std::vector<Source>& sources);

}  // namespace shardwise
