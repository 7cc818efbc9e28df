// Runs placed plans on a device. This is the only code that records or waits for an event.
#pragma once

#include <any>
#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/device.h"
#include "runtime/disk.h"
#include "runtime/plan/placement.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/timeline.h"
#include "runtime/plan/waits.h"

namespace shardwise {

struct Program {
  Plan plan{};
  Placement placement{};
  Waits waits{};
};

Program compile(Plan plan);

class Executor {
 public:
  // Allocates the arenas of the device and the host. Only a plan with buffers on the disk needs a `disk`.
  Executor(Device& device, Communicator& communicator, const MemoryUse& memory, Disk* disk = nullptr);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Launches every op and returns. Runs of one program may overlap; another program first waits for them, since
  // it lays out the arenas differently. The program must outlive the executor.
  void run(const Program& program, std::any arguments, bool timed = false);
  // Waits for a timed run, and returns when each of its launches ran.
  std::vector<Span> timeline();
  // Waits for the latest run's result op, and returns what it wrote on the host.
  std::byte* result();
  void finish();

  const Arena& arena(Space space) const { return arenas_[index_of(space)]; }

 private:
  void switch_to(const Program& program);

  Device& device_;
  Communicator& communicator_;
  Disk* disk_;
  std::array<Arena, space_count> arenas_;  // The disk's arena has a size, but no memory.
  const Program* current_ = nullptr;
  std::vector<bool> awaited_;  // By op of the current program: whether to record an event, which has the op's index.
};

}  // namespace shardwise
