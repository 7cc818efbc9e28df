// The ops that move memory between the host and the device.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "runtime/disk.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// The stream whose kernels work in a space.
constexpr Stream home_stream(Space space) { return space == Space::device ? Stream::compute : Stream::host; }

// The cost of a kernel that reads and writes `bytes`. On a copy stream it is 0: the simulator would charge those bytes
// to the host link, and the kernel takes very little time next to the copy.
constexpr Cost kernel_cost(Stream stream, int64_t bytes) {
  return {.bytes = stream == Stream::to_device || stream == Stream::to_host ? 0 : bytes};
}

// Copies within the device or the host, or between them. The direction decides the stream.
void copy(Plan& plan, std::string name, const Region& to, const Region& from);

// Copies a device region to a new host buffer, or a host region to a new device buffer.
Region copy_across(Plan& plan, std::string name, Purpose purpose, const Region& from);

// to = from, rounded to nearest.
void convert(Plan& plan, std::string name, Stream stream, const Region& to, const Region& from);

// sum += term. The sum is in fp32.
void add_to(Plan& plan, std::string name, Stream stream, const Region& sum, const Region& term);

void clear(Plan& plan, std::string name, const Region& region);
// A fresh buffer of zeros.
Region zeroed_buffer(Plan& plan, std::string name, Space space, Purpose purpose, DType type, int64_t count);

// Double buffering: one slice is being copied while the next is being computed.
class Staging {
 public:
  Staging(Plan& plan, Space space, Purpose purpose);

  Region next(DType type, int64_t count);

 private:
  Plan& plan_;
  std::array<Region, 2> buffers_;
  size_t turn_ = 0;
};

// Returns `length`, or a longer one if `total` would need over 32 slices. So a plan's size does not grow with the
// model.
constexpr int64_t slice_length(int64_t total, int64_t length) {
  constexpr int64_t most_slices = 32;
  const int64_t least = total / most_slices;
  return std::max(length, round_up(least, least > disk_page_bytes ? disk_page_bytes : 64));
}

// Calls body(first, count) for consecutive slices of `total` elements, each of slice_length().
template <class Body>
void for_slices(int64_t total, int64_t length, const Body& body) {
  length = slice_length(total, length);
  for (int64_t first = 0; first < total; first += length) body(first, std::min(length, total - first));
}

}  // namespace shardwise
