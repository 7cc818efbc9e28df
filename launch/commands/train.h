// `shardwise train`: from wherever the run stands to its end, with its log and its checkpoints.
#pragma once

#include "launch/output/console.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

enum class Ending : uint8_t { done, stopped };

Ending train_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
