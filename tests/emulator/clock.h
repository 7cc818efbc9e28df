// Vector clocks: what streams, events and the host know to have finished.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace shardwise::emulator {

constexpr int most_streams = 16;

// One operation: its stream, and its number there from 1.
struct Moment {
  int stream = 0;
  uint64_t time = 0;
  const char* name = "";
};

struct Clock {
  bool covers(const Moment& moment) const { return times[moment.stream] >= moment.time; }
  void join(const Clock& other) {
    for (int stream = 0; stream < most_streams; ++stream) times[stream] = std::max(times[stream], other.times[stream]);
  }

  std::array<uint64_t, most_streams> times{};
};

struct Operation : Moment {
  Clock after{};  // all that surely finishes before it starts
};

}  // namespace shardwise::emulator
