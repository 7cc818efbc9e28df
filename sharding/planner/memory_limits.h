// Whether a job fits its memory, and which nearby strategies would.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/plan/placement.h"
#include "sharding/job.h"

namespace shardwise {

// Per rank, in bytes.
struct MemoryLimits {
  std::optional<int64_t> device{};
  std::optional<int64_t> host{};
  std::optional<int64_t> both{};  // where the two arenas come from the same memory

  // The most by which any limit is exceeded; 0 if none is.
  int64_t excess(const MemoryUse& memory) const;
};

struct Alternative {
  Strategy strategy{};
  MemoryUse memory{};
};

struct Alternatives {
  std::vector<Alternative> fitting{};    // the least costly first; none only adds changes to another
  std::optional<Alternative> closest{};  // where none fits
};

// Tries other stages, micro-batches, waves, recompute levels and offloads. Precision and global batch stay.
Alternatives find_alternatives(const Job& job, const MemoryLimits& limits);

}  // namespace shardwise
