// The CPU's kernels, in the widest vectors that it has. They run on the calling thread and its pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "runtime/kernels.h"

namespace shardwise {

// The calling thread must have been through prepare_kernel_thread().
std::unique_ptr<Kernels> make_cpu_kernels(int threads, std::atomic<int64_t>& optimizer_launches);

int64_t cpu_workspace_bytes(const KernelNeeds& needs, int threads);

}  // namespace shardwise
