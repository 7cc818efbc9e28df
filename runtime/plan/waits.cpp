#include "runtime/plan/waits.h"

#include <algorithm>
#include <array>
#include <map>

namespace shardwise {
namespace {

// A vector clock: for each stream, the serial number of an op on it. Numbers start at 1, and 0 means no op.
using Clock = std::array<int, stream_count>;

void advance(Clock& clock, const Clock& other) {
  for (size_t stream = 0; stream < stream_count; ++stream) clock[stream] = std::max(clock[stream], other[stream]);
}

// The latest op of `needed` that `known` does not cover, or zero.
int latest_beyond(const Clock& needed, const Clock& known) {
  int latest = 0;
  for (size_t stream = 0; stream < stream_count; ++stream)
    latest = std::max(latest, needed[stream] > known[stream] ? needed[stream] : 0);
  return latest;
}

// The latest accesses to every address of an arena or a buffer. Both calls advance `needed` to the ops that must come
// first.
class History {
 public:
  void read(int64_t begin, int64_t end, Stream stream, int serial, Clock& needed) {
    const auto last = split(end);
    for (auto segment = split(begin); segment != last; ++segment) {
      advance(needed, segment->second.writer);
      segment->second.readers[index_of(stream)] = serial;
    }
  }

  void write(int64_t begin, int64_t end, Stream stream, int serial, Clock& needed) {
    const auto last = split(end);
    const auto first = split(begin);
    for (auto segment = first; segment != last; ++segment) {
      advance(needed, segment->second.writer);
      advance(needed, segment->second.readers);
    }
    segments_.erase(std::next(first), last);
    first->second = {};
    first->second.writer[index_of(stream)] = serial;
  }

 private:
  struct Accesses {
    Clock writer{};
    Clock readers{};  // since that write
  };
  using Segments = std::map<int64_t, Accesses>;  // each reaches to the next one's start

  Segments::iterator split(int64_t address) {
    const auto next = segments_.upper_bound(address);
    const auto holder = std::prev(next);
    return holder->first == address ? holder : segments_.emplace_hint(next, address, holder->second);
  }

  Segments segments_{{0, Accesses{}}};
};

// `locate` gives a region's history, and its address there.
template <class Locate>
Waits waits_by(const Plan& plan, const Locate& locate) {
  // Two laps show all that a loop needs: every later lap depends on its predecessor as the second does on the first.
  std::vector<int> launches;
  plan.for_each_launch(std::min<int64_t>(plan.loop.laps, 2), [&](int op, int64_t) { launches.push_back(op); });
  const int count = static_cast<int>(launches.size());
  Waits waits(plan.ops.size());
  std::array<Clock, stream_count> known{};   // what each stream is already ordered after
  std::vector<Clock> clocks(2 * count + 1);  // by serial number: its stream's clock after that op

  // The plan is played twice and the second run's waits are kept, so that they cover the run before.
  for (int serial = 1; serial <= 2 * count; ++serial) {
    const int index = launches[(serial - 1) % count];
    const Op& op = plan.ops[index];
    Clock needed{};
    for (const Region& region : op.reads) {
      const auto [history, begin] = locate(region);
      history->read(begin, begin + region.bytes(), op.stream, serial, needed);
    }
    for (const Region& region : op.writes) {
      const auto [history, begin] = locate(region);
      history->write(begin, begin + region.bytes(), op.stream, serial, needed);
    }

    Clock& clock = known[index_of(op.stream)];
    clock[index_of(op.stream)] = serial;
    // The latest first, since a later op may imply an earlier one, but never the reverse.
    while (const int other = latest_beyond(needed, clock)) {
      advance(clock, clocks[other]);
      const int other_index = launches[(other - 1) % count];
      if (serial > count && std::ranges::count(waits[index], other_index) == 0) waits[index].push_back(other_index);
    }
    clocks[serial] = clock;
  }
  return waits;
}

}  // namespace

Waits derive_waits(const Plan& plan, const Placement& placement) {
  std::array<History, space_count> histories;
  return waits_by(plan, [&](const Region& region) {
    return std::pair(&histories[index_of(region.space)], placement.address(region));
  });
}

Waits derive_waits_without_reuse(const Plan& plan) {
  std::vector<History> histories(plan.buffers.size());
  return waits_by(plan, [&](const Region& region) { return std::pair(&histories[region.buffer], region.offset); });
}

}  // namespace shardwise
