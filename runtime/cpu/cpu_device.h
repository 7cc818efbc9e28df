// The CPU back end. Its streams are threads, and its two arenas are separate, so it runs the same plans as a GPU.
#pragma once

#include <memory>
#include <string>

#include "runtime/cpu/arithmetic.h"
#include "runtime/device.h"

namespace shardwise {

// Refuses a CPU without AVX2.
InstructionSet inspect_cpu();
std::string cpu_library_versions();

// The compute stream gets a pool of `threads`, and so does the host stream.
std::unique_ptr<Device> make_cpu_device(int threads);
// The same, with only some of the instructions that this CPU has.
std::unique_ptr<Device> make_cpu_device(int threads, const InstructionSet& instructions);

}  // namespace shardwise
