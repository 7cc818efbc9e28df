// The ops that move memory between the host and the device.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "runtime/plan/plan.h"

namespace shardwise {

// The stream whose kernels work in a space.
constexpr Stream home_stream(Space space) { return space == Space::device ? Stream::compute : Stream::host; }

// Within a space or between the two, on the stream that serves that direction.
void copy(Plan& plan, std::string name, const Region& to, const Region& from);

// A copy of `from` in a new buffer of the other space.
Region copy_across(Plan& plan, std::string name, Purpose purpose, const Region& from);

// sum += term, in fp32.
void add_to(Plan& plan, std::string name, Stream stream, const Region& sum, const Region& term);

void clear(Plan& plan, std::string name, const Region& region);
// A fresh buffer of zeros.
Region zeroed_buffer(Plan& plan, std::string name, Space space, Purpose purpose, DType type, int64_t count);

// Two buffers used in turn, so that one slice is on its way while the next is being made.
class Staging {
 public:
  Staging(Plan& plan, Space space, Purpose purpose);

  Region next(DType type, int64_t count);

 private:
  Plan& plan_;
  std::array<Region, 2> buffers_;
  size_t turn_ = 0;
};

// Calls body(first, count) for consecutive slices of `total`. They are `length` long, or longer where there would be so
// many that the plan would grow with the parameter count.
template <class Body>
void for_slices(int64_t total, int64_t length, const Body& body) {
  constexpr int64_t most_slices = 32;
  length = std::max(length, round_up(total / most_slices, 64));
  for (int64_t first = 0; first < total; first += length) body(first, std::min(length, total - first));
}

}  // namespace shardwise
