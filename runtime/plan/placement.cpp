// Persistent buffers come first. The others are placed largest first, each at the lowest offset that is free for its
// whole life. A tree over time keeps that search from looking at every buffer.
#include "runtime/plan/placement.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "runtime/disk.h"

namespace shardwise {
namespace {

// Address ranges, sorted, with touching ones merged.
class Spans {
 public:
  bool empty() const { return spans_.empty(); }

  void add(int64_t begin, int64_t end) {
    const auto first = std::ranges::lower_bound(spans_, begin, {}, &Span::end);
    auto last = first;
    for (; last != spans_.end() && last->begin <= end; ++last) {
      begin = std::min(begin, last->begin);
      end = std::max(end, last->end);
    }
    if (first == last) {
      spans_.insert(first, {begin, end});
    } else {
      *first = {begin, end};
      spans_.erase(first + 1, last);
    }
  }

  int64_t first_gap(int64_t from, int64_t bytes) const {
    auto span = std::ranges::upper_bound(spans_, from, {}, &Span::end);
    for (; span != spans_.end() && span->begin < from + bytes; ++span) from = span->end;
    return from;
  }

 private:
  struct Span {
    int64_t begin;
    int64_t end;
  };
  std::vector<Span> spans_;
};

// Which addresses are taken at which moments: a segment tree, with the leaves at moments_ + moment.
class Occupancy {
 public:
  explicit Occupancy(size_t moments) : moments_(std::bit_ceil(moments)), nodes_(2 * moments_) {}

  // Adds the moments from `first` to `last` to those of the next take().
  void select(size_t first, size_t last) {
    for (size_t left = moments_ + first, right = moments_ + last + 1; left < right; left /= 2, right /= 2) {
      if (left % 2 == 1) inside_.push_back(left++);
      if (right % 2 == 1) inside_.push_back(--right);
    }
    for (size_t left = (moments_ + first) / 2, right = (moments_ + last) / 2; left > 0; left /= 2, right /= 2) {
      above_.push_back(left);
      if (right != left) above_.push_back(right);
    }
  }

  // Takes the lowest `bytes` that are free at all the selected moments.
  int64_t take(int64_t bytes) {
    obstacles_.clear();
    for (const size_t node : inside_) obstacles_.push_back(&nodes_[node].sometime);
    for (const size_t node : above_) obstacles_.push_back(&nodes_[node].throughout);
    std::erase_if(obstacles_, [](const Spans* spans) { return spans->empty(); });

    int64_t offset = 0;
    for (int64_t before = -1; before != offset;) {
      before = offset;
      for (const Spans* spans : obstacles_) offset = spans->first_gap(offset, bytes);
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
    Spans throughout;  // taken for all of this node's moments
    Spans sometime;    // taken by this node or one below it
  };

  size_t moments_;
  std::vector<Node> nodes_;
  std::vector<size_t> inside_;  // the fewest nodes that make up the selected moments
  std::vector<size_t> above_;   // the ancestors of their ends
  std::vector<const Spans*> obstacles_;
};

// With a disk, the buffers on both sides of its transfers start at whole pages.
int64_t alignment_in(const Plan& plan, Space space) {
  const bool has_disk = std::ranges::count(plan.buffers, Space::disk, &Buffer::space) > 0;
  return has_disk && space != Space::device ? disk_page_bytes : alignment_bytes;
}

// Numbers the ops so that lives overlap as before, with a new number only where a birth follows a death.
std::vector<size_t> moments_of_ops(const Plan& plan, const std::vector<int>& buffers) {
  std::vector<bool> births(plan.ops.size());
  std::vector<bool> deaths(plan.ops.size());
  for (const int buffer : buffers) {
    births[plan.buffers[buffer].first_op] = true;
    deaths[plan.buffers[buffer].last_op] = true;
  }
  std::vector<size_t> moments(plan.ops.size());
  size_t moment = 0;
  bool died = false;
  for (size_t op = 0; op < moments.size(); ++op) {
    if (births[op] && died) {
      ++moment;
      died = false;
    }
    moments[op] = moment;
    died = died || deaths[op];
  }
  return moments;
}

void add_passing_peaks(SpaceUse& use, const Plan& plan, const std::vector<int>& buffers, int64_t alignment) {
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

SpaceUse place_space(const Plan& plan, Space space, std::vector<int64_t>& offsets) {
  const int64_t alignment = alignment_in(plan, space);
  const auto padded_bytes = [=](const Buffer& buffer) { return round_up(buffer.bytes, alignment); };
  SpaceUse use;
  std::vector<int> passing;
  for (int index = 0; index < std::ssize(plan.buffers); ++index) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.space != space) continue;
    if (buffer.persistent) {
      offsets[index] = use.arena_bytes;
      use.arena_bytes += padded_bytes(buffer);
      use.peaks[index_of(buffer.purpose)] += padded_bytes(buffer);
    } else if (buffer.first_op >= 0) {
      passing.push_back(index);
    }
  }
  if (passing.empty()) return use;
  add_passing_peaks(use, plan, passing, alignment);

  // Among equals the longest life goes first, so that nested lives stack without gaps.
  std::ranges::sort(passing, {}, [&](int index) {
    const Buffer& buffer = plan.buffers[index];
    return std::tuple(-buffer.bytes, buffer.first_op - buffer.last_op, index);
  });
  const std::vector<size_t> moments = moments_of_ops(plan, passing);
  Occupancy occupancy(moments.back() + 1);
  const int64_t floor = use.arena_bytes;
  const auto select_life = [&](int index) {
    occupancy.select(moments[plan.buffers[index].first_op], moments[plan.buffers[index].last_op]);
  };
  std::vector<bool> is_successor(plan.buffers.size());
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.successor >= 0) is_successor[buffer.successor] = true;
  }
  for (const int index : passing) {
    if (is_successor[index]) continue;
    const Buffer& buffer = plan.buffers[index];
    select_life(index);
    if (buffer.successor >= 0) select_life(buffer.successor);
    offsets[index] = floor + occupancy.take(padded_bytes(buffer));
    if (buffer.successor >= 0) offsets[buffer.successor] = offsets[index];
    use.arena_bytes = std::max(use.arena_bytes, offsets[index] + padded_bytes(buffer));
  }
  return use;
}

}  // namespace

void MemoryUse::cover(const MemoryUse& other) {
  for (size_t space = 0; space < space_count; ++space) {
    SpaceUse& use = spaces[space];
    use.arena_bytes = std::max(use.arena_bytes, other.spaces[space].arena_bytes);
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
