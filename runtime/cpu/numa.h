// Keeps a rank's host memory and threads on the NUMA node of its GPU. Copies and the offloaded optimizer then do not
// cross between sockets.
#pragma once

#include <string>

#include "runtime/communicator.h"

namespace shardwise {

// Every rank calls it, before it allocates pinned memory or starts its `threads`. Memory prefers that node unless the
// process has a memory policy already. Threads are bound to it only if every rank still has a core for each.
// Returns what was done, for people; or nothing where all nodes are equally near.
std::string bind_near_gpu(const std::string& pci_address, int threads, Communicator& communicator);

}  // namespace shardwise
