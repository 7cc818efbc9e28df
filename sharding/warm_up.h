// Takes each route of a job's collectives once. NCCL connects a route, and allocates its buffers, when it is first
// used. That must happen before the GPU's free memory is counted.
#pragma once

#include "runtime/communicator.h"
#include "runtime/device.h"
#include "sharding/job.h"

namespace shardwise {

// Every rank calls it. It takes up to 128 MiB of the device, and frees them.
void warm_up_collectives(const Job& job, Device& device, Communicator& communicator);

}  // namespace shardwise
