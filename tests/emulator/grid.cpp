#include "emulator/grid.h"

#include <pmmintrin.h>

// The layer under boost::context::fiber, which would unwind a faulted kernel's threads through the compiler's hooks.
#include <boost/context/detail/fcontext.hpp>
#include <cstring>
#include <map>
#include <vector>

#include "emulator/accesses.h"
#include "emulator/faults.h"
#include "emulator/machine.h"
#include "emulator/streams.h"

// NOLINTBEGIN(readability-identifier-naming)
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace shardwise::emulator {
namespace {

namespace context = boost::context::detail;

constexpr size_t most_threads = 1024;
constexpr size_t stack_bytes = (64 << 10) + 192;  // no power of two, or all stacks' tops would share a cache set
constexpr size_t warp_lanes = Lanes().size();

struct Thread {
  enum class State : uint8_t { unstarted, at_instruction, at_barrier, done };

  context::fcontext_t fiber = nullptr;
  State state = State::unstarted;
  uint3 index{};
  int barrier_line = 0;
  void (*instruction)(const Lanes&) = nullptr;
  void* operands = nullptr;
  std::vector<std::pair<void*, uint4>> copies;
};
using State = Thread::State;

// A page of it takes memory only once a thread has used it.
alignas(64) std::byte stack_memory[most_threads * stack_bytes];

struct Block {
  std::span<std::byte> stacks = stack_memory;
  std::vector<uint4> shared;
  std::vector<Thread> threads;
  const KernelLaunch* launch = nullptr;
  Accesses* accesses = nullptr;
  Thread* running = nullptr;
  Thread* warp_end = nullptr;  // of the running warp
  context::fcontext_t scheduler = nullptr;
  const char* fault = nullptr;
} block;

std::map<const void*, size_t> allowed_shared_bytes;

// Leaves this context in `own`, and goes on in another. Whoever is resumed stores the context that it came from.
void switch_context(context::fcontext_t& own, context::fcontext_t other) {
  const context::transfer_t from = context::jump_fcontext(other, static_cast<void*>(&own));
  *static_cast<context::fcontext_t*>(from.data) = from.fctx;
}

// The running warp's first lane from this one on that has not left the kernel.
Thread* next_lane(Thread* lane) {
  while (lane != block.warp_end && lane->state == State::done) ++lane;
  return lane != block.warp_end && block.fault == nullptr ? lane : nullptr;
}

void enter(Thread& thread) {
  block.running = &thread;
  threadIdx = thread.index;
  block.accesses->enter(static_cast<uint32_t>(&thread - block.threads.data()));
}

void run_fiber(context::transfer_t from);

void resume(Thread& thread, context::fcontext_t& own) {
  if (thread.state == State::unstarted) {
    std::byte* top = block.stacks.data() + (&thread - block.threads.data() + 1) * stack_bytes;
    thread.fiber = context::make_fcontext(top, stack_bytes, run_fiber);
  }
  enter(thread);
  switch_context(own, thread.fiber);
}

// Switches take much of the emulator's time. So a lane hands over to the next, and only the last to the scheduler.
void suspend(State state) {
  Accesses::leave();
  Thread& thread = *block.running;
  thread.state = state;
  Thread* next = next_lane(&thread + 1);
  next != nullptr ? resume(*next, thread.fiber) : switch_context(thread.fiber, block.scheduler);
}

// A thread that ends leaves its fiber to the next lane, if that has not started.
void run_fiber(context::transfer_t from) {
  *static_cast<context::fcontext_t*>(from.data) = from.fctx;
  for (;;) {
    block.launch->run_thread(block.launch->arguments.data());
    if (!block.running->copies.empty()) kernel_fault("a thread ends before its asynchronous copies have");
    Thread* next = next_lane(block.running + 1);
    if (next == nullptr || next->state != State::unstarted) break;
    block.running->state = State::done;
    enter(*next);
  }
  suspend(State::done);
}

// Until all its lanes are at the barrier or done.
void run_warp(std::span<Thread> warp) {
  block.warp_end = warp.data() + warp.size();
  while (Thread* first = next_lane(warp.data())) {
    resume(*first, block.scheduler);
    if (block.fault != nullptr) throw Fault(std::exchange(block.fault, nullptr));
    Lanes lanes{};
    void (*instruction)(const Lanes&) = nullptr;
    bool diverged = false;
    bool at_barrier = false;
    for (size_t lane = 0; lane < warp.size(); ++lane) {
      const Thread& thread = warp[lane];
      at_barrier = at_barrier || thread.state == State::at_barrier;
      if (thread.state != State::at_instruction) continue;
      diverged = diverged || (instruction != nullptr && instruction != thread.instruction);
      instruction = thread.instruction;
      lanes[lane] = thread.operands;
    }
    if (instruction == nullptr) return;
    require(!diverged && !at_barrier, "the lanes that a warp's instruction names do not all reach it");
    instruction(lanes);
  }
}

void run_block() {
  std::memset(block.shared.data(), poison, block.shared.size() * sizeof(uint4));
  for (Thread& thread : block.threads) {
    thread.state = State::unstarted;
    thread.copies.clear();
  }
  const std::span all(block.threads);
  for (block.accesses->begin_block(all.size());; block.accesses->begin_phase()) {
    for (size_t first = 0; first < all.size(); first += warp_lanes) {
      run_warp(all.subspan(first, std::min(warp_lanes, all.size() - first)));
    }
    if (std::ranges::all_of(all, [](const Thread& thread) { return thread.state == State::done; })) return;
    require(std::ranges::all_of(all,
                                [&](const Thread& thread) {
                                  return thread.state == State::at_barrier &&
                                         thread.barrier_line == all[0].barrier_line;
                                }),
            "the threads of a block do not all reach the same __syncthreads");
  }
}

void check_limits(const KernelLaunch& launch) {
  const auto [x, y, z] = launch.grid;
  require(x > 0 && y > 0 && z > 0 && x <= INT32_MAX && y <= 65535 && z <= 65535, "a grid cannot be {} x {} x {}", x, y,
          z);
  const uint64_t threads = uint64_t{launch.block.x} * launch.block.y * launch.block.z;
  require(threads > 0 && threads <= most_threads && launch.block.z <= 64, "a block cannot be {} x {} x {}",
          launch.block.x, launch.block.y, launch.block.z);
  const size_t allowed = allowed_shared_bytes.try_emplace(launch.kernel, 48 << 10).first->second;
  require(launch.shared_bytes <= allowed, "it asks for {} bytes of shared memory, and has opted in to {}",
          launch.shared_bytes, allowed);
}

// As nvcc's --ftz=true. A fiber starts with its creator's mode.
struct FlushingDenormals {
  FlushingDenormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushingDenormals() { _mm_setcsr(before); }

  unsigned before = _mm_getcsr();
};

void run_blocks(const KernelLaunch& launch) {
  check_limits(launch);
  const Operation operation = enqueue(launch.stream, launch.name);
  count_kernel(launch.name, launch.shared_bytes);
  block.launch = &launch;
  block.threads.resize(size_t{launch.block.x} * launch.block.y * launch.block.z);
  block.shared.resize(launch.shared_bytes / sizeof(uint4) + 1);
  gridDim = launch.grid;
  blockDim = launch.block;
  for (unsigned number = 0; number < block.threads.size(); ++number)
    block.threads[number].index = {number % blockDim.x, number / blockDim.x % blockDim.y,
                                   number / blockDim.x / blockDim.y};

  const DeviceAccess device;
  const FlushingDenormals flushing;
  Accesses accesses({{device.first, device.bytes},
                     std::as_bytes(std::span(block.shared)).first(launch.shared_bytes),
                     block.stacks,
                     launch.arguments});
  block.accesses = &accesses;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
    }
  }
  accesses.report(operation);
}

}  // namespace

void run_grid(const KernelLaunch& launch) {
  attempt([&] {
    try {
      run_blocks(launch);
    } catch (const Fault& fault) {
      throw Fault(fmt::format("in the kernel \"{}\", {}", launch.name, fault.what()));
    }
  });
}

void allow_shared_memory(const void* kernel, int bytes) {
  require(bytes <= most_shared_bytes(), "sm_{} does not have {} bytes of shared memory", capability(), bytes);
  allowed_shared_bytes[kernel] = bytes;
}

void kernel_fault(const char* what) {
  block.fault = what;
  suspend(State::done);
  std::abort();
}

void* shared_memory_base() { return block.shared.data(); }

bool on_stack(const void* address) {
  return address >= block.stacks.data() && address < block.stacks.data() + block.stacks.size();
}

void block_barrier(int line) {
  block.running->barrier_line = line;
  suspend(State::at_barrier);
}

void warp_instruction(unsigned mask, void (*instruction)(const Lanes&), void* operands) {
  if (mask != UINT32_MAX) kernel_fault("only masks of a whole warp are emulated");
  block.running->instruction = instruction;
  block.running->operands = operands;
  suspend(State::at_instruction);
}

void start_async_copy(void* to, const void* from) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(uint4) != 0) {
    kernel_fault("a misaligned address in cp.async");
  }
  uint4 bytes{};
  if (from != nullptr) {
    note_access(from, sizeof(bytes), Use::read);
    std::memcpy(&bytes, from, sizeof(bytes));
  }
  note_access(to, sizeof(bytes), Use::write);
  std::memset(to, poison, sizeof(bytes));
  block.running->copies.emplace_back(to, bytes);
  if (capability() < 80) finish_async_copies();
}

void finish_async_copies() {
  for (const auto& [to, bytes] : block.running->copies) {
    note_access(to, sizeof(bytes), Use::write);
    std::memcpy(to, &bytes, sizeof(bytes));
  }
  block.running->copies.clear();
}

}  // namespace shardwise::emulator
