// Measures a machine, for the command `calibrate` and for `bench`.
#pragma once

#include "launch/hardware/back_end.h"
#include "runtime/disk.h"

namespace shardwise {

struct CalibratedRank {
  const Hardware& hardware;
  const BackEnd& back_end;
  int threads = 1;
  int host_cores = 1;
  Disk* disk = nullptr;              // is measured too, and overwritten
  std::optional<DType> only_type{};  // to measure beside fp32, instead of all
};

// Every rank calls it, and all work at once. Returns the content of a hardware file.
Json calibrate(const CalibratedRank& rank);

}  // namespace shardwise
