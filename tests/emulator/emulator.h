// A GPU for tests: CUDA's runtime, cuBLASLt's products and NCCL, run on the host under the rules of the real ones.
// docs/gpus.md says what it checks. One thread launches; others may only ask for errors and whether a stream is idle.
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
