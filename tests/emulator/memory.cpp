#include "emulator/memory.h"
#include "runtime/numerics/elements.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <vector>

#include "emulator/faults.h"
#include "emulator/machine.h"
#include "runtime/tensor.h"

namespace shardwise::emulator {
namespace {

constexpr int64_t page_bytes = 4096;
constexpr int64_t huge_page_bytes = 2 << 20;

// Addresses are never used twice, so a freed pointer stays wrong. A gap follows each allocation.
struct Addresses {
  static constexpr size_t reserved = size_t{256} << 30;

  explicit Addresses(int protection)
      : base(static_cast<std::byte*>(
            ::mmap(nullptr, reserved, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    require(base != MAP_FAILED, "the system will not reserve its addresses");
    base += -reinterpret_cast<uintptr_t>(base) % huge_page_bytes;
    ::madvise(base, reserved - huge_page_bytes, MADV_HUGEPAGE);  // which makes mprotect quick
  }

  std::byte* base;
  int64_t used = alignment_bytes;
  int64_t live = 0;
};

Addresses& addresses(Kind kind) {
  static Addresses device(PROT_NONE);
  static Addresses pinned(PROT_READ | PROT_WRITE);
  return kind == Kind::device ? device : pinned;
}

// What is known of the bytes from one offset to the next.
struct History {
  Moment write;
  std::vector<Moment> reads;  // since then, the latest of each stream
};

struct Allocation {
  using Histories = std::map<size_t, History>;

  // Makes `begin` and `end` the starts of histories.
  std::pair<Histories::iterator, Histories::iterator> split(size_t begin, size_t end) {
    const auto split_before = [&](Histories::iterator next, size_t offset) {
      const auto holder = std::prev(next);
      return holder->first == offset ? holder : histories.emplace_hint(next, offset, holder->second);
    };
    auto next = histories.upper_bound(begin);
    const auto first = split_before(next, begin);
    while (next != histories.end() && next->first <= end) ++next;
    return {first, split_before(next, end)};
  }

  size_t bytes;
  Histories histories{{0, {}}};
};

std::map<const std::byte*, Allocation>& allocations() {
  static std::map<const std::byte*, Allocation> all;
  return all;
}

void require_order(const Operation& operation, Use use, const Moment& earlier, const char* earlier_use) {
  if (operation.after.covers(earlier)) return;
  throw Fault(fmt::format(R"(a race: "{}" {} memory that "{}" {} on another stream, and no wait orders them)",
                          operation.name, use == Use::read ? "reads" : "writes", earlier.name, earlier_use));
}

}  // namespace

void* allocate(Kind kind, size_t bytes) {
  Addresses& space = addresses(kind);
  const auto size = static_cast<int64_t>(bytes);
  if (space.live + size > (kind == Kind::device ? memory_bytes() : most_pinned_bytes())) return nullptr;
  std::byte* memory = space.base + space.used;
  space.used += round_up(size, alignment_bytes) + alignment_bytes;
  space.live += size;
  require(space.used < static_cast<int64_t>(Addresses::reserved) / 2, "it has run out of addresses");
  allocations().emplace(memory, Allocation{bytes});
  const DeviceAccess access;
  std::memset(memory, poison, bytes);
  return memory;
}

void release(Kind kind, void* memory, const Clock& host) {
  auto* first = static_cast<std::byte*>(memory);
  const auto found = allocations().find(first);
  require(found != allocations().end() && kind_of(memory) == kind, "a pointer is freed that was not allocated so");
  const auto bytes = static_cast<int64_t>(found->second.bytes);
  touch({{.name = "freeing"}, host}, Use::write, kind, first, bytes);
  allocations().erase(found);
  addresses(kind).live -= bytes;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(first) % huge_page_bytes);
  if (bytes > skipped) ::madvise(first + skipped, (bytes - skipped) / huge_page_bytes * huge_page_bytes, MADV_DONTNEED);
}

int64_t free_device_bytes() { return memory_bytes() - addresses(Kind::device).live; }

int64_t& free_memory_readings() {
  static int64_t count = 0;
  return count;
}

Kind kind_of(const void* pointer) {
  for (const Kind kind : {Kind::device, Kind::pinned}) {
    if (pointer >= addresses(kind).base && pointer < addresses(kind).base + addresses(kind).used) return kind;
  }
  return Kind::pageable;
}

void touch(const Operation& operation, Use use, Kind kind, const void* first, size_t bytes) {
  if (bytes == 0) return;
  constexpr std::array kinds{"pageable", "pinned", "device"};
  require(kind_of(first) == kind, "\"{}\" is given {} memory where it needs {} memory", operation.name,
          kinds.at(static_cast<size_t>(kind_of(first))), kinds.at(static_cast<size_t>(kind)));
  const auto* begin = static_cast<const std::byte*>(first);
  auto holder = allocations().upper_bound(begin);
  if (holder != allocations().begin()) --holder;
  require(
      holder != allocations().end() && begin >= holder->first && begin + bytes <= holder->first + holder->second.bytes,
      "\"{}\" {} out of bounds, or memory that was freed", operation.name, use == Use::read ? "reads" : "writes");

  Allocation& allocation = holder->second;
  const auto [start, end] = allocation.split(begin - holder->first, begin + bytes - holder->first);
  for (auto part = start; part != end; ++part) {
    History& history = part->second;
    require_order(operation, use, history.write, "writes");
    if (use == Use::write) {
      for (const Moment& read : history.reads) require_order(operation, use, read, "reads");
    } else {
      std::erase_if(history.reads, [&](const Moment& read) { return operation.after.covers(read); });
      history.reads.push_back(operation);
    }
  }
  if (use == Use::read) return;
  allocation.histories.erase(std::next(start), end);
  start->second = {operation, {}};
}

DeviceAccess::DeviceAccess() {
  const Addresses& space = addresses(Kind::device);
  const auto lowest = allocations().lower_bound(space.base);
  const int64_t freed = lowest == allocations().end() ? space.used : std::min(space.used, lowest->first - space.base);
  first = space.base + freed / huge_page_bytes * huge_page_bytes;
  bytes = space.base + round_up(space.used + page_bytes, huge_page_bytes) - first;
  ::mprotect(first, bytes, PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() { ::mprotect(first, bytes, PROT_NONE); }

}  // namespace shardwise::emulator
