#include "runtime/cpu/cores.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

#include "runtime/cpu/host_limits.h"

namespace shardwise {
namespace {

Cores cores_of_thread() {
  cpu_set_t mask;
  if (::sched_getaffinity(0, sizeof(mask), &mask) != 0) return {0};
  Cores cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &mask)) continue;
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    cores.insert(siblings >> first ? first : cpu);
  }
  return cores;
}

// The system grants a thread that asks for every core those that its container or job allows.
Cores allowed_cores() {
  Cores cores;
  std::thread([&] {
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof(all));
    ::sched_setaffinity(0, sizeof(all), &all);
    cores = cores_of_thread();
  }).join();
  return cores;
}

}  // namespace

CoreShare share_cores(const Cores& own, const std::vector<Cores>& masks, const Cores& allowed,
                      std::optional<double> quota) {
  double share = 0;
  for (const int core : own) {
    share += 1.0 / static_cast<double>(std::ranges::count_if(masks, [&](auto& mask) { return mask.contains(core); }));
  }
  Cores used;
  for (const Cores& mask : masks) used.insert(mask.begin(), mask.end());
  auto usable = static_cast<double>(allowed.size());
  if (quota) {
    share = std::min(share, *quota / static_cast<double>(masks.size()));
    usable = std::min(usable, *quota);
  }
  return {.threads = std::max(1, static_cast<int>(std::floor(share + 1e-6))),
          .idle_cores = std::max(0, static_cast<int>(usable) - static_cast<int>(used.size())),
          .host_cores = std::max(1, std::min(static_cast<int>(usable), static_cast<int>(used.size())))};
}

CoreShare share_cores(Communicator& communicator) {
  const Cores own = cores_of_thread();
  const std::vector<std::string> all = communicator.all_gather_text(fmt::format("{}", fmt::join(own, " ")));
  std::vector<Cores> masks;
  for (const int rank : communicator.local_ranks()) {
    std::istringstream numbers(all[rank]);
    masks.emplace_back(std::istream_iterator<int>(numbers), std::istream_iterator<int>());
  }
  return share_cores(own, masks, allowed_cores(), core_quota());
}

}  // namespace shardwise
