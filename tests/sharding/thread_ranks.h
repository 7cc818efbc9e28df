// Ranks as threads of one process: quick to start, and in full view of the sanitizers.
#pragma once

#include <functional>

#include "runtime/communicator.h"

namespace shardwise {

// Runs `work` once per rank. If one rank throws, the others' collectives throw too, and the first failure is
// thrown here. A message of another size than its receiver expects fails.
void on_ranks(int ranks, const std::function<void(Communicator&)>& work, const Hosts& hosts = {});

}  // namespace shardwise
