// A GPU for tests: CUDA's runtime, cuBLASLt's products and NCCL, run on the host under the rules of the real ones.
// docs/gpus.md says what it checks. One thread launches; others may only ask for errors and abort NCCL.
#pragma once

#include <cstdint>
#include <string>

namespace shardwise::emulator {

// The first rule that was broken, or nothing. Until it is taken, every call fails with it, and so does the process.
std::string take_fault();

// Calls so far that may hold up the launching thread on a real GPU.
int64_t blocking_calls();

struct Work {
  int64_t launches = 0;  // of anything on a stream
  int64_t bytes = 0;     // that each reads, plus those that it writes, however often; cuBLASLt's workspace is left out
};
// Since the last call.
Work take_work();

}  // namespace shardwise::emulator
