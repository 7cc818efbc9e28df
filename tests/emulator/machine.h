// The emulated host's GPUs, as the environment describes them:
// EMULATED_GPUS (8), EMULATED_SM (80), EMULATED_MIB of each (16384), EMULATED_PINNED_MIB of a process (any), and
// CUDA_VISIBLE_DEVICES.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwise::emulator {

// Their numbers on the host.
std::vector<int> visible_gpus();
int capability();
constexpr int multiprocessors = 108;
int64_t memory_bytes();
int64_t most_pinned_bytes();
int64_t most_shared_bytes();
// Whether EMULATED_DEFECT names this one:
//   products  are off by a thousandth, as if fp32 ones were made in TF32
//   split     a product with a long sum loses its last part
//   shape     a product whose depth is 300 loses its last term
//   cudnn     its attention takes too large a scale
//   driver    is too old for the build's PTX
//   network   ncclCommInitRank never returns
bool has_defect(std::string_view name);

// This thread's GPU among the visible ones, or -1.
int& current_gpu();

}  // namespace shardwise::emulator
