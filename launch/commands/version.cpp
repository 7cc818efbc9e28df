#include "launch/commands/version.h"

#include <fmt/format.h>

#include "runtime/cpu/cpu_device.h"
#include "runtime/gpu.h"
#include "runtime/mpi/mpi_communicator.h"

namespace shardwise {
namespace {

template <class Describe>
std::string or_why_not(const Describe& describe) {
  try {
    return describe();
  } catch (const std::runtime_error& error) {
    return fmt::format("not usable: {}", error.what());
  }
}

std::string describe_cuda() {
  const CudaSource cuda = installed_cuda();
  const std::string obstacle = cuda.obstacle();
  return cuda.load().versions() + (obstacle.empty() ? "" : "; not usable here: " + obstacle);
}

}  // namespace

std::string describe_build() {
  return fmt::format("shardwise {}\ncpu   {}; {}\ncuda  {}\nmpi   {}", SHARDWISE_VERSION, cpu_library_versions(),
                     or_why_not([] { return inspect_cpu().name(); }), or_why_not(describe_cuda), mpi_version());
}

}  // namespace shardwise
