// What Linux lets this job have of the host, cgroup limits included, and what this process has taken.
// `root` is the file system's root; tests give one of their own.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/io/file.h"

namespace shardwise {

struct FreeMemory {
  int64_t bytes = 0;
  bool set_by_cgroup = false;
};

// File pages that can be dropped count as free.
std::optional<FreeMemory> free_memory(const Path& root = "/");

// The cgroup's limit on CPU time, as a number of cores.
std::optional<double> core_quota(const Path& root = "/");

int64_t peak_resident_bytes();
// Returns freed memory to the system, and lets the peak start anew from what is resident now.
void forget_peak_resident_bytes();

}  // namespace shardwise
