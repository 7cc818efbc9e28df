// Gives each buffer of a plan an offset in its space's arena, and reuses the memory of buffers that are no longer
// needed.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "runtime/plan/plan.h"

namespace shardwise {

struct SpaceUse {
  int64_t arena_bytes = 0;  // All that the plan needs in this space, including `outside_bytes`.
  // Each purpose's own peak. They peak at different times, so their sum may exceed the arena.
  std::array<int64_t, purpose_count> peaks{};
  int64_t outside_bytes = 0;  // the peak of what units allocate by themselves

  int64_t allocated_bytes() const { return arena_bytes - outside_bytes; }
  int64_t operator[](Purpose purpose) const { return peaks[index_of(purpose)]; }
};

struct MemoryUse {
  std::array<SpaceUse, space_count> spaces{};

  const SpaceUse& operator[](Space space) const { return spaces[index_of(space)]; }
  // Grows to hold another plan that runs in the same arenas.
  void cover(const MemoryUse& other);
};

struct Placement {
  std::vector<int64_t> offsets{};  // by buffer
  MemoryUse memory{};

  int64_t address(const Region& region) const { return offsets[region.buffer] + region.offset; }
};

Placement place(const Plan& plan);

}  // namespace shardwise
