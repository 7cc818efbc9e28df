// Persistent buffers come first. Temporary buffers are then placed largest first, each at the lowest offset that is
// free for its whole lifetime. A segment tree over time keeps that search from looking at every buffer.
#include "runtime/plan/placement.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "runtime/disk.h"

namespace shardwise {
namespace {

// A sorted set of address ranges. Ranges that touch are merged.
class AddressRanges {
 public:
  bool empty() const { return ranges_.empty(); }

  void add(int64_t begin, int64_t end) {
    const auto first = std::ranges::lower_bound(ranges_, begin, {}, &Range::end);
    auto last = first;
    for (; last != ranges_.end() && last->begin <= end; ++last) {
      begin = std::min(begin, last->begin);
      end = std::max(end, last->end);
    }
    if (first == last) {
      ranges_.insert(first, {begin, end});
    } else {
      *first = {begin, end};
      ranges_.erase(first + 1, last);
    }
  }

  int64_t first_gap(int64_t from, int64_t bytes) const {
    auto range = std::ranges::upper_bound(ranges_, from, {}, &Range::end);
    for (; range != ranges_.end() && range->begin < from + bytes; ++range) from = range->end;
    return from;
  }

 private:
  struct Range {
    int64_t begin;
    int64_t end;
  };
  std::vector<Range> ranges_;
};

// Records which addresses are in use at which time. It is a segment tree, and the leaf of time t is nodes_[times_ + t].
class Occupancy {
 public:
  explicit Occupancy(size_t times) : times_(std::bit_ceil(times)), nodes_(2 * times_) {}

  // Adds the times from `first` to `last` to the lifetime that the next call of take() allocates for.
  void select(size_t first, size_t last) {
    for (size_t left = times_ + first, right = times_ + last + 1; left < right; left /= 2, right /= 2) {
      if (left % 2 == 1) inside_.push_back(left++);
      if (right % 2 == 1) inside_.push_back(--right);
    }
    for (size_t left = (times_ + first) / 2, right = (times_ + last) / 2; left > 0; left /= 2, right /= 2) {
      above_.push_back(left);
      if (right != left) above_.push_back(right);
    }
  }

  // Allocates `bytes` at the lowest offset that is free at all the selected times, and returns that offset.
  int64_t take(int64_t bytes) {
    obstacles_.clear();
    for (const size_t node : inside_) obstacles_.push_back(&nodes_[node].sometime);
    for (const size_t node : above_) obstacles_.push_back(&nodes_[node].throughout);
    std::erase_if(obstacles_, [](const AddressRanges* taken) { return taken->empty(); });

    int64_t offset = 0;
    for (int64_t before = -1; before != offset;) {
      before = offset;
      for (const AddressRanges* taken : obstacles_) offset = taken->first_gap(offset, bytes);
    }
    for (const size_t node : inside_) {
      nodes_[node].throughout.add(offset, offset + bytes);
      nodes_[node].sometime.add(offset, offset + bytes);
    }
    for (const size_t node : above_) nodes_[node].sometime.add(offset, offset + bytes);
    inside_.clear();
    above_.clear();
    return offset;
  }

 private:
  struct Node {
    AddressRanges throughout;  // in use at every time that this node covers
    AddressRanges sometime;    // in use at some time that this node covers
  };

  size_t times_;
  std::vector<Node> nodes_;
  std::vector<size_t> inside_;  // the fewest nodes that cover exactly the selected times
  std::vector<size_t> above_;   // the ancestors of the first and the last selected leaf
  std::vector<const AddressRanges*> obstacles_;
};

// Direct I/O needs whole pages, so a plan with a disk aligns its host and disk buffers to pages.
int64_t alignment_in(const Plan& plan, Space space) {
  const bool has_disk = std::ranges::count(plan.buffers, Space::disk, &Buffer::space) > 0;
  return has_disk && space != Space::device ? disk_page_bytes : alignment_bytes;
}

// Gives each op a time, and uses as few distinct times as possible so that the tree stays small. The time advances only
// where one buffer's lifetime starts after another's has ended, so the same lifetimes overlap as before.
std::vector<size_t> times_of_ops(const Plan& plan, const std::vector<int>& buffers) {
  std::vector<bool> starts_a_lifetime(plan.ops.size());
  std::vector<bool> ends_a_lifetime(plan.ops.size());
  for (const int buffer : buffers) {
    starts_a_lifetime[plan.buffers[buffer].first_op] = true;
    ends_a_lifetime[plan.buffers[buffer].last_op] = true;
  }
  std::vector<size_t> times(plan.ops.size());
  size_t time = 0;
  bool one_has_ended = false;
  for (size_t op = 0; op < times.size(); ++op) {
    if (starts_a_lifetime[op] && one_has_ended) {
      ++time;
      one_has_ended = false;
    }
    times[op] = time;
    one_has_ended = one_has_ended || ends_a_lifetime[op];
  }
  return times;
}

// Adds the temporary buffers to each purpose's peak.
void add_temporary_peaks(SpaceUse& use, const Plan& plan, const std::vector<int>& buffers, int64_t alignment) {
  std::vector<std::array<int64_t, purpose_count>> changes(plan.ops.size() + 1);
  for (const int index : buffers) {
    const Buffer& buffer = plan.buffers[index];
    changes[buffer.first_op][index_of(buffer.purpose)] += round_up(buffer.bytes, alignment);
    changes[buffer.last_op + 1][index_of(buffer.purpose)] -= round_up(buffer.bytes, alignment);
  }
  std::array<int64_t, purpose_count> live = use.peaks;
  for (const auto& change : changes) {
    for (size_t purpose = 0; purpose < purpose_count; ++purpose) {
      live[purpose] += change[purpose];
      use.peaks[purpose] = std::max(use.peaks[purpose], live[purpose]);
    }
  }
}

int64_t outside_peak(const Plan& plan, std::vector<int> buffers, int64_t alignment) {
  std::erase_if(buffers, [&](int index) { return !plan.buffers[index].outside; });
  SpaceUse use;
  if (!buffers.empty()) add_temporary_peaks(use, plan, buffers, alignment);
  return use[Purpose::activations];
}

SpaceUse place_space(const Plan& plan, Space space, std::vector<int64_t>& offsets) {
  const int64_t alignment = alignment_in(plan, space);
  const auto padded_bytes = [=](const Buffer& buffer) { return round_up(buffer.bytes, alignment); };
  SpaceUse use;
  std::vector<int> temporaries;
  for (int index = 0; index < std::ssize(plan.buffers); ++index) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.space != space) continue;
    if (buffer.persistent) {
      offsets[index] = use.arena_bytes;
      use.arena_bytes += padded_bytes(buffer);
      use.peaks[index_of(buffer.purpose)] += padded_bytes(buffer);
    } else if (buffer.first_op >= 0) {
      temporaries.push_back(index);
    }
  }
  if (temporaries.empty()) return use;
  add_temporary_peaks(use, plan, temporaries, alignment);
  use.outside_bytes = outside_peak(plan, temporaries, alignment);
  std::erase_if(temporaries, [&](int index) { return plan.buffers[index].outside; });

  // Among buffers of equal size, the longest-lived goes first, so that nested lifetimes stack without gaps.
  std::ranges::sort(temporaries, {}, [&](int index) {
    const Buffer& buffer = plan.buffers[index];
    return std::tuple(-buffer.bytes, buffer.first_op - buffer.last_op, index);
  });
  const std::vector<size_t> times = times_of_ops(plan, temporaries);
  Occupancy occupancy(times.back() + 1);
  const int64_t floor = use.arena_bytes;
  const auto select_lifetime = [&](int index) {
    occupancy.select(times[plan.buffers[index].first_op], times[plan.buffers[index].last_op]);
  };
  std::vector<bool> is_successor(plan.buffers.size());
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.successor >= 0) is_successor[buffer.successor] = true;
  }
  for (const int index : temporaries) {
    if (is_successor[index]) continue;
    const Buffer& buffer = plan.buffers[index];
    select_lifetime(index);
    if (buffer.successor >= 0) select_lifetime(buffer.successor);
    offsets[index] = floor + occupancy.take(padded_bytes(buffer));
    if (buffer.successor >= 0) offsets[buffer.successor] = offsets[index];
    use.arena_bytes = std::max(use.arena_bytes, offsets[index] + padded_bytes(buffer));
  }
  use.arena_bytes += use.outside_bytes;
  return use;
}

}  // namespace

void MemoryUse::cover(const MemoryUse& other) {
  for (size_t space = 0; space < space_count; ++space) {
    SpaceUse& use = spaces[space];
    const int64_t allocated = std::max(use.allocated_bytes(), other.spaces[space].allocated_bytes());
    use.outside_bytes = std::max(use.outside_bytes, other.spaces[space].outside_bytes);
    use.arena_bytes = allocated + use.outside_bytes;
    for (size_t purpose = 0; purpose < purpose_count; ++purpose) {
      use.peaks[purpose] = std::max(use.peaks[purpose], other.spaces[space].peaks[purpose]);
    }
  }
}

Placement place(const Plan& plan) {
  Placement placement{.offsets = std::vector<int64_t>(plan.buffers.size())};
  for (const Space space : all_spaces) {
    placement.memory.spaces[index_of(space)] = place_space(plan, space, placement.offsets);
  }
  return placement;
}

}  // namespace shardwise
