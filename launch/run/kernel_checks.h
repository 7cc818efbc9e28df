// The comparisons with which a run on a GPU begins. Every rank makes every call.
//
// A difference ends the run. With SHARDWISE_KERNEL_CHECK=warn it is only printed, for someone who has found a limit to
// be too tight for their GPU.
#pragma once

#include "launch/hardware/back_end.h"
#include "launch/output/reporter.h"
#include "launch/spec/run_spec.h"
#include "sharding/engine.h"

namespace shardwise {

// Every kernel on small shapes, against the CPU.
void compare_with_cpu(const BackEnd& back_end, const RunSpec& spec, Communicator& communicator,
                      const Reporter& reporter);

// NVIDIA's libraries at the job's own shapes, against our kernels. It takes no more memory than the job's arena will,
// or 256 MiB.
void compare_at_real_shapes(const BackEnd& back_end, const Job& job, const Forecast& forecast,
                            Communicator& communicator, const Reporter& reporter);

}  // namespace shardwise
