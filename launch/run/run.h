// All that `train` and `eval` do before they touch output_dir or allocate an arena, so that bad input fails early.
#pragma once

#include <memory>

#include "launch/hardware/back_end.h"
#include "launch/output/console.h"
#include "launch/spec/memory_check.h"
#include "runtime/cpu/cores.h"
#include "runtime/cpu/disk_file.h"
#include "sharding/engine.h"

namespace shardwise {

struct PreparedRun {
  CoreShare cores;
  std::unique_ptr<const StatedRun> stated;
  std::unique_ptr<BackEnd> back_end;
  AvailableMemory available;
  SettledJob settled;
  Programs programs;
  std::unique_ptr<DiskFile> disk;  // null if nothing is kept there
};

// Every rank calls it. It reads the configs, compares the ranks, opens the device, settles the strategy and writes the
// plans. On the way it checks the kernels, the memory and the data, and reserves the disk's space.
PreparedRun prepare_run(const Request& request, Communicator& communicator, Console& console);

// The samples of the whole run, epoch after epoch, in the order in which it takes them.
std::unique_ptr<const Samples> training_order(const StatedRun& stated, const TrainingSpec& training);

}  // namespace shardwise
