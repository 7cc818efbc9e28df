// Shares a host's cores among its ranks, following each rank's affinity mask.
#pragma once

#include <sched.h>

#include <optional>
#include <set>
#include <vector>

#include "runtime/communicator.h"

namespace shardwise {

// Physical cores, each named by its first hardware thread. Matrix multiplication gains nothing from a second.
using Cores = std::set<int>;

struct CoreShare {
  int threads = 1;     // for this rank
  int idle_cores = 0;  // that the job may use, but that no rank on this host is bound to
  int host_cores = 1;  // that the ranks on this host have between them
};

// `masks` has the affinity mask of every rank on the host. `quota` is a cgroup's limit on all of them, in cores.
CoreShare share_cores(const Cores& own, const std::vector<Cores>& masks, const Cores& allowed,
                      std::optional<double> quota);

// The same, for the running job. Every rank calls it.
CoreShare share_cores(Communicator& communicator);

// Gives its thread back the affinity mask that it had, which opening a GPU may narrow.
class AffinityKeeper {
 public:
  AffinityKeeper() : is_known_(::sched_getaffinity(0, sizeof(mask_), &mask_) == 0) {}
  AffinityKeeper(const AffinityKeeper&) = delete;
  AffinityKeeper& operator=(const AffinityKeeper&) = delete;
  ~AffinityKeeper() {
    if (is_known_) ::sched_setaffinity(0, sizeof(mask_), &mask_);
  }

 private:
  cpu_set_t mask_{};
  bool is_known_;
};

}  // namespace shardwise
