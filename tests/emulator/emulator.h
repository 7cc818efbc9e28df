// A GPU for tests: CUDA's runtime, cuBLASLt's products and NCCL, run on the host under the rules of the real ones.
// One thread launches; others may only ask for errors and whether a stream is idle. machine.h describes the host.
//
// Kernels are compiled as C++, with a fiber for each thread and a hook on each load and store. Only
// runtime/cuda/kernels/hardware.cuh, which has the launch and the PTX, is replaced. Tensor cores truncate their sums,
// as real ones do. cuDNN's attention is replaced by plain loops. Each of these faults ends a run:
//
//   kernels   a race between threads; an access out of bounds, misaligned or to host memory; a barrier or shuffle that
//             not all threads reach; a grid, block or shared memory above the limits; sm_80 instructions on sm_75
//   streams   conflicting accesses that no event orders; stream 0; a stream of another GPU; a CUDA call in a host
//             function
//   copies    pageable memory; the wrong direction; overlap; memory freed or written while a copy is in flight. A
//   result
//             is NaN until the host has waited for it.
//   cuBLASLt  wrong shapes, types, leading dimensions or alignment; an algorithm chosen for another matrix
//             multiplication; split sums in 16 bits. Some epilogues and algorithms are refused, to try the fallbacks.
//   NCCL      calls that differ between ranks; overlap that is not in place; two ranks on one GPU; several messages for
//             one peer in a group; a route that is first used after free memory was counted
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>

namespace shardwise::emulator {

// The first rule that was broken, or nothing. Until it is taken, every call fails with it, and so does the process.
std::string take_fault();

// Calls so far that may hold up the launching thread on a real GPU.
int64_t blocking_calls();

// The emulator cannot see what a host function reads and writes. One that says so here has it checked for races.
void declare_host_access(const void* first, size_t bytes, bool writes);

struct KernelUse {
  int64_t launches = 0;
  size_t shared_bytes = 0;  // the most that a block had
};

struct Work {
  int64_t launches = 0;  // of anything on a stream
  int64_t bytes = 0;     // that each reads, plus those that it writes, however often; cuBLASLt's workspace is left out
  int64_t tensor_core_products = 0;             // the mma instructions of our own kernels
  std::map<std::string, KernelUse> kernels{};   // by name
  std::set<std::array<int64_t, 3>> products{};  // the m, n and k of each shape
};
// Since the last call.
Work take_work();

}  // namespace shardwise::emulator
