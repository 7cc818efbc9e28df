// Seeded plans of random ops on random parts of short-lived buffers.
#pragma once

#include <algorithm>
#include <random>

#include "runtime/plan/plan.h"

namespace shardwise {

// Each op hashes what it reads into what it writes, so any op that runs out of order changes the lasting buffer.
inline Plan random_plan(uint32_t seed, int ops) {
  std::mt19937 random(seed);
  const auto below = [&](size_t limit) { return static_cast<int64_t>(random() % limit); };
  const auto part_of = [&](const Region& region) {
    const int64_t first = below(region.count);
    return region.slice(first, 1 + below(region.count - first));
  };
  Plan plan;
  const Region result = plan.persistent_buffer(Space::host, Purpose::parameters, DType::uint64, 8);
  std::vector<Region> live{result};
  for (int index = 0; index <= ops; ++index) {
    std::vector<Region> reads{part_of(live[below(live.size())]), part_of(live[below(live.size())])};
    Region written = part_of(live[below(live.size())]);
    if (index == ops) {
      reads = live;
      written = result;
    } else if (below(2) == 0) {
      written = live.emplace_back(plan.buffer(static_cast<Space>(below(2)), static_cast<Purpose>(below(purpose_count)),
                                              DType::uint64, 1 + below(200)));
    }
    if (live.size() > 6) live.erase(live.begin() + 1 + below(5));
    plan.add({.stream = static_cast<Stream>(below(stream_count)),
              .reads = reads,
              .writes = {written},
              .call = [=](const Launch& launch) {
                uint64_t hash = index;
                for (const Region& region : reads) {
                  for (const uint64_t value : std::span(launch[region].row<uint64_t>(), region.count))
                    hash = hash * 31 + value;
                }
                for (uint64_t& value : std::span(launch[written].row<uint64_t>(), written.count)) value = hash++;
              }});
  }
  plan.result_op = ops;
  return plan;
}

}  // namespace shardwise
