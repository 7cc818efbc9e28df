// The back end under test: the CPU, or with TEST_DEVICE=cuda the first GPU, which is emulated where that is linked.
#pragma once

#include <memory>

#include "runtime/device.h"

namespace shardwise {

bool tests_gpu();
// Whether the program that the tests start is shardwise-emulated.
bool program_is_emulated();
// TEST_GPUS, which tests/run.sh sets. Without it, there are enough for any test.
int test_gpus();
bool has_bf16();
std::unique_ptr<Device> make_test_device(int threads);
int64_t test_workspace_bytes(const KernelNeeds& needs, int threads);

}  // namespace shardwise
