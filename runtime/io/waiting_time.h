// Measures how long a wait has lasted, without the time in which the process was suspended. A scheduler or a container
// runtime suspends all ranks at once, so none of them has stalled.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace shardwise {

class WaitingTime {
 public:
  // The waiting thread calls it several times a second. So a longer gap means that the thread did not run.
  std::chrono::duration<double> so_far() {
    const Clock::time_point now = Clock::now();
    return total_ += std::min<Clock::duration>(now - std::exchange(last_, now), std::chrono::milliseconds(500));
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point last_ = Clock::now();
  Clock::duration total_{};
};

}  // namespace shardwise
