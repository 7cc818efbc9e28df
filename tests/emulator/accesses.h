// Sees every load and store of a running kernel, and finds the races among its threads.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "emulator/memory.h"

namespace shardwise::emulator {

// The memory that a kernel may use.
struct KernelMemory {
  std::span<const std::byte> device, shared, stacks, arguments;
};

// While it lives, the compiler's hooks on this thread report to it.
class Accesses {
 public:
  explicit Accesses(const KernelMemory& memory);
  Accesses(const Accesses&) = delete;
  Accesses& operator=(const Accesses&) = delete;
  ~Accesses();

  // A phase lasts from one barrier to the next.
  void begin_block(uint32_t threads);
  void begin_phase();
  void enter(uint32_t thread);
  static void leave();

  // Ends the kernel if the access breaks a rule.
  inline void note(const void* address, size_t bytes, Use use);
  // Hands all accesses to device memory to touch().
  void report(const Operation& operation) const;

  // Who last wrote two bytes, and who has read them since: numbers that rise with the block, the phase and the thread.
  struct Cell {
    bool operator==(const Cell&) const = default;

    uint32_t writer, reader;
  };

 private:
  // Of memory that other threads can reach too.
  void note_common(const void* address, size_t bytes, Use use);
  void note_cells(Cell* first, Cell* end, Use use, bool shared) const;
  Cell after_use(Cell cell, Use use, bool shared) const;
  void open_page(size_t index);

  KernelMemory memory_;
  std::vector<size_t> touched_pages_;
  uint32_t threads_ = 0;
  uint32_t block_start_ = 1;
  uint32_t phase_start_ = 1;
  uint32_t current_ = 0;
};

// For instructions that are not compiled with the hooks.
void note_access(const void* address, size_t bytes, Use use);

}  // namespace shardwise::emulator
