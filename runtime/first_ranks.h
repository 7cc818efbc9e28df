// Runs work on some of a job's ranks, as if the job had no others.
#pragma once

#include <functional>

#include "runtime/communicator.h"

namespace shardwise {

// Every rank calls it. The first `count` ranks run `work` with a communicator of their own, and the others sleep until
// rank 0 is done. A SharedError from the work is then thrown on all ranks.
void on_first_ranks(Communicator& all, int count, const std::function<void(Communicator&)>& work);

}  // namespace shardwise
