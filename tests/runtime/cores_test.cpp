#include "runtime/cpu/cores.h"

#include "runtime/cpu/host_limits.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

TEST_CASE("threads follow the affinity masks") {
  const Cores eight{0, 1, 2, 3, 4, 5, 6, 7};
  const auto share = [&](const std::vector<Cores>& masks, std::optional<double> quota = {}) {
    const CoreShare result = share_cores(masks.front(), masks, eight, quota);
    return std::pair(result.threads, result.idle_cores);
  };
  CHECK(share({eight}) == std::pair(8, 0));
  CHECK(share({eight, eight}) == std::pair(4, 0));
  CHECK(share({{0}, {1}}) == std::pair(1, 6));  // mpirun's default for two ranks
  CHECK(share({{0, 1, 2}, {0, 1, 2}, {0, 1, 2}, {3, 4, 5, 6, 7}}) == std::pair(1, 0));
  CHECK(share(std::vector(20, eight)) == std::pair(1, 0));
  CHECK(share({eight, eight}, 4.5) == std::pair(2, 0));
  CHECK(share({{0}, {1}}, 2) == std::pair(1, 0));
}

TEST_CASE("free memory is the least of the host's and every enclosing cgroup's") {
  const Scratch root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n");
  const auto free = [&] {
    const FreeMemory found = free_memory(root.path()).value_or(FreeMemory{});
    return std::pair(found.bytes, found.set_by_cgroup);
  };
  CHECK(free() == std::pair(int64_t{8'192'000}, false));
  CHECK_FALSE(core_quota(root.path()));

  SECTION("version 2") {
    root.write("proc/self/cgroup", "0::/job/step\n");
    root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
    root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
    root.write("sys/fs/cgroup/job/memory.max", "5000000\n");
    root.write("sys/fs/cgroup/job/memory.current", "3000000\n");
    root.write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 1500000\nactive_file 500000\n");
    root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  }
  SECTION("version 1") {
    root.write("proc/self/cgroup", "5:cpu,cpuacct:/job\n4:memory:/job\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000000\n");
    root.write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000000\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "250000\n");
    root.write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  }
  CHECK(free() == std::pair(int64_t{4'000'000}, true));
  CHECK(core_quota(root.path()) == 2.5);
}

}  // namespace shardwise
