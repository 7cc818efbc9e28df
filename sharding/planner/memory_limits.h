// The memory that a rank's arenas may take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "runtime/plan/placement.h"

namespace shardwise {

// In bytes.
struct MemoryLimits {
  std::optional<int64_t> device{};
  std::optional<int64_t> host{};
  std::optional<int64_t> both{};  // on the CPU, where the two arenas come from the same memory
  std::optional<int64_t> disk{};

  // The most by which any limit is exceeded, or 0 if none is.
  int64_t excess(const MemoryUse& memory) const {
    const auto over = [](int64_t bytes, std::optional<int64_t> limit) { return limit ? bytes - *limit : 0; };
    const int64_t on_device = memory[Space::device].arena_bytes;
    const int64_t on_host = memory[Space::host].arena_bytes;
    return std::max({int64_t{0}, over(on_device, device), over(on_host, host), over(on_device + on_host, both),
                     over(memory[Space::disk].arena_bytes, disk)});
  }
};

}  // namespace shardwise
