// The .cu files are compiled with -fsanitize=thread,alignment, and this file stands in for both sanitizers' libraries.
#include "emulator/accesses.h"

#include <cstring>

#include "emulator/grid.h"
#include "emulator/streams.h"

extern "C" const char __executable_start, _end;  // NOLINT: the linker's names for this program's code and globals

namespace shardwise::emulator {
namespace {

constexpr size_t cell_page_bytes = 1024;
constexpr size_t cell_bytes = 2;
constexpr uint32_t several = 1U << 31;  // marks a reader who is not alone in its phase
constexpr size_t page_cells = cell_page_bytes / cell_bytes;
using Page = std::array<Accesses::Cell, page_cells>;

// Kept from kernel to kernel, since allocating them would take most of the time.
std::vector<std::unique_ptr<Page>> pages;
std::vector<std::unique_ptr<Page>> spare_pages;
std::vector<Accesses::Cell> shared_cells;

thread_local Accesses* watching = nullptr;

bool holds(std::span<const std::byte> range, const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(range.data()) < range.size();
}

}  // namespace

Accesses::Accesses(const KernelMemory& memory) : memory_(memory) {
  pages.resize(std::max(pages.size(), memory.device.size() / cell_page_bytes + 1));
  shared_cells.assign(memory.shared.size() / cell_bytes + 1, {});
}

Accesses::~Accesses() {
  leave();
  for (const size_t page : touched_pages_) spare_pages.push_back(std::move(pages[page]));
}

void Accesses::begin_block(uint32_t threads) {
  begin_phase();
  block_start_ = phase_start_;
  threads_ = threads;
}
void Accesses::begin_phase() { phase_start_ += threads_; }

void Accesses::enter(uint32_t thread) {
  current_ = phase_start_ + thread;
  watching = this;
}
void Accesses::leave() { watching = nullptr; }

Accesses::Cell Accesses::after_use(Cell cell, Use use, bool shared) const {
  const auto conflicts = [&](uint32_t other) {
    const uint32_t number = other & ~several;
    if (number < block_start_) return other != 0 && !shared;  // each block has shared memory of its own
    return number >= phase_start_ && other != current_;
  };
  if (conflicts(cell.writer) || (use == Use::write && conflicts(cell.reader))) {
    kernel_fault(shared ? "a race: two threads use the same shared memory, one of them writing, with no __syncthreads"
                        : "a race: two threads use the same device memory, one of them writing, with no barrier");
  }
  if (use == Use::write) return {current_, cell.reader};
  return {cell.writer, conflicts(cell.reader) ? cell.reader | several : current_};
}

// Neighbours mostly have the same past, and so share one judgement.
void Accesses::note_cells(Cell* first, Cell* end, Use use, bool shared) const {
  while (first != end) {
    const Cell before = *first;
    const Cell after = after_use(before, use, shared);
    for (; first != end && *first == before; ++first) *first = after;
  }
}

[[gnu::noinline]] void Accesses::open_page(size_t index) {
  watching = nullptr;  // the library's code may be a copy with hooks
  if (spare_pages.empty()) spare_pages.push_back(std::make_unique<Page>());
  pages[index] = std::move(spare_pages.back());
  spare_pages.pop_back();
  pages[index]->fill({});
  touched_pages_.push_back(index);
  watching = this;
}

[[gnu::noinline, gnu::flatten]] void Accesses::note_common(const void* address, size_t bytes, Use use) {
  if (bytes == 0) return;
  const auto* first = static_cast<const std::byte*>(address);
  const bool shared = holds(memory_.shared, first);
  const std::span<const std::byte> space = shared ? memory_.shared : memory_.device;
  if (!holds(space, first) || !holds(space, first + bytes - 1))
    kernel_fault("an access is out of bounds: it lies neither in device memory nor in the block's shared memory");
  const auto offset = static_cast<size_t>(first - space.data());
  const size_t end = (offset + bytes - 1) / cell_bytes + 1;
  size_t cell = offset / cell_bytes;
  if (shared) return note_cells(shared_cells.data() + cell, shared_cells.data() + end, use, true);
  for (size_t page = cell / page_cells; cell < end; cell = ++page * page_cells) {
    if (!pages[page]) open_page(page);
    Cell* cells = pages[page]->data();
    note_cells(cells + cell % page_cells, cells + std::min(page_cells, end - page * page_cells), use, false);
  }
}

[[gnu::always_inline]] inline void Accesses::note(const void* address, size_t bytes, Use use) {
  if (holds(memory_.stacks, address)) return;
  const bool constant = holds(memory_.arguments, address) || (address >= &__executable_start && address < &_end);
  if (!constant || use == Use::write) note_common(address, bytes, use);
}

void Accesses::report(const Operation& operation) const {
  std::vector<size_t> in_order = touched_pages_;
  std::ranges::sort(in_order);
  const std::byte* start = nullptr;
  const std::byte* end = nullptr;
  Use run_use = Use::read;
  size_t cells = 0;
  for (const size_t page : in_order) {
    const std::byte* address = memory_.device.data() + page * cell_page_bytes;
    for (const Cell& cell : *pages[page]) {
      if (cell.writer != 0 || cell.reader != 0) {
        cells += cell.writer != 0 && cell.reader != 0 ? 2 : 1;
        const Use use = cell.writer != 0 ? Use::write : Use::read;
        if (address != end || use != run_use) {
          touch(operation, run_use, Kind::device, start, end - start);
          start = address;
          run_use = use;
        }
        end = address + cell_bytes;
      }
      address += cell_bytes;
    }
  }
  count_bytes(cells * cell_bytes);
  touch(operation, run_use, Kind::device, start, end - start);
}

void note_access(const void* address, size_t bytes, Use use) {
  if (watching != nullptr) watching->note(address, bytes, use);
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the compiler's names
extern "C" {

#define SHARDWISE_HOOKS(bytes)                                                                 \
  void __tsan_read##bytes(void* address) { note_access(address, bytes, Use::read); }           \
  void __tsan_write##bytes(void* address) { note_access(address, bytes, Use::write); }         \
  void __tsan_unaligned_read##bytes(void* address) { note_access(address, bytes, Use::read); } \
  void __tsan_unaligned_write##bytes(void* address) { note_access(address, bytes, Use::write); }
SHARDWISE_HOOKS(1)
SHARDWISE_HOOKS(2)
SHARDWISE_HOOKS(4)
SHARDWISE_HOOKS(8)
SHARDWISE_HOOKS(16)

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  note_access(from, bytes, Use::read);
  note_access(to, bytes, Use::write);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int value, size_t bytes) {
  note_access(to, bytes, Use::write);
  return std::memset(to, value, bytes);
}
void __tsan_init() {}
void __tsan_vptr_read(void** /*pointer*/) {}
void __tsan_vptr_update(void** /*pointer*/, void* /*value*/) {}

void __ubsan_handle_type_mismatch_v1_abort(void* /*where*/, void* /*address*/) {
  if (watching == nullptr) std::abort();
  kernel_fault("a misaligned address: an access of N bytes must lie at a multiple of N");
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace shardwise::emulator
