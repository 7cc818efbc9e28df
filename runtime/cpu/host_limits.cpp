#include "runtime/cpu/host_limits.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace shardwise {
namespace {

// The number that opens a file. "max" and -1 mean no limit.
std::optional<int64_t> limit_in(const Path& path) {
  int64_t value = 0;
  if (std::ifstream(path) >> value && value >= 0) return value;
  return std::nullopt;
}

// The number on the line that starts with the word `key`.
std::optional<int64_t> entry_in(const Path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string word;
    int64_t value = 0;
    if (std::istringstream(line) >> word >> value && word == key) return value;
  }
  return std::nullopt;
}

// This process's cgroups for a controller, in either version, with all their ancestors: any of them may limit it.
std::vector<Path> cgroups(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {  // id:controllers:path
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    Path folder = root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller);
    folders.push_back(folder);
    for (const Path& part : Path(line.substr(second + 1)).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

}  // namespace

std::optional<FreeMemory> free_memory(const Path& root) {
  std::optional<FreeMemory> least;
  if (const auto kib = entry_in(root / "proc/meminfo", "MemAvailable:")) least = {*kib * 1024, false};
  for (const Path& folder : cgroups(root, "memory")) {
    for (const MemoryFiles files :
         {MemoryFiles{"memory.max", "memory.current", "active_file", "inactive_file"},
          MemoryFiles{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"}}) {
      const auto limit = limit_in(folder / files.limit);
      if (!limit) continue;
      const int64_t cache = entry_in(folder / "memory.stat", files.active_cache).value_or(0) +
                            entry_in(folder / "memory.stat", files.inactive_cache).value_or(0);
      const int64_t used = std::clamp<int64_t>(limit_in(folder / files.usage).value_or(0) - cache, 0, *limit);
      if (!least || *limit - used < least->bytes) least = {*limit - used, true};
    }
  }
  return least;
}

std::optional<double> core_quota(const Path& root) {
  std::optional<double> least;
  for (const Path& folder : cgroups(root, "cpu")) {
    double quota = 0;
    double period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = static_cast<double>(limit_in(folder / "cpu.cfs_quota_us").value_or(0));
      period = static_cast<double>(limit_in(folder / "cpu.cfs_period_us").value_or(0));
    }
    if (quota > 0 && period > 0) least = std::min(least.value_or(quota / period), quota / period);
  }
  return least;
}

// Not getrusage, whose figure starts from that of the process that forked this one.
int64_t peak_resident_bytes() { return entry_in("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

void forget_peak_resident_bytes() {
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;
}

}  // namespace shardwise
