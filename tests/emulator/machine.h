// The emulated host's GPUs, as the environment describes them:
// EMULATED_GPUS (8), EMULATED_SM (80), EMULATED_MIB of each (16384), and CUDA_VISIBLE_DEVICES.
#pragma once

#include <cstdint>
#include <vector>

namespace shardwise::emulator {

// Their numbers on the host.
std::vector<int> visible_gpus();
int capability();
int64_t memory_bytes();
int64_t most_shared_bytes();
// With EMULATED_DEFECT=1, products are off by a thousandth, as if fp32 ones were made in TF32.
bool is_defective();

// This thread's GPU among the visible ones, or -1.
int& current_gpu();

}  // namespace shardwise::emulator
