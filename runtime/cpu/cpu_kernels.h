// The CPU's kernels, in the widest vectors that it has. They run on the calling thread and its pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "runtime/cpu/arithmetic.h"
#include "runtime/kernels.h"

namespace shardwise {

// What the kernels of a device have done so far.
struct KernelCounts {
  std::atomic<int64_t> optimizer_launches = 0;
  std::atomic<int64_t> tasks = 0;  // that their threads could share
};

// The calling thread must have been through prepare_kernel_thread().
std::unique_ptr<Kernels> make_cpu_kernels(int threads, KernelCounts& counts,
                                          const InstructionSet& instructions = instruction_set());

int64_t cpu_workspace_bytes(const KernelNeeds& needs, int threads);

}  // namespace shardwise
