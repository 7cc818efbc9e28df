// Hardware files: a machine's figures, for predicting a step's time. docs/planning.md has their keys.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/gpu.h"
#include "runtime/io/json.h"
#include "runtime/plan/machine.h"

namespace shardwise {

struct HardwareFile {
  std::string name{};
  Machine machine{};
  double matrix_efficiency = 1;  // by which the machine's rates lie below the peaks
  std::optional<double> tf32_flops_per_s{};
  std::optional<int64_t> device_bytes{};
  int64_t reserved_bytes = 0;           // of those, for CUDA and its libraries
  int64_t nccl_reserved_bytes = 0;      // and so many more with several ranks
  std::optional<int64_t> host_bytes{};  // of a whole host

  // The GPU memory that is left for the device arena.
  std::optional<int64_t> device_limit(int ranks) const;
};

HardwareFile read_hardware(const Json& figures, const std::string& source);
// A file, or the name of one of those in configs/hardware, which are built in.
HardwareFile open_hardware(const std::string& path_or_name);
std::vector<std::string> built_in_hardware();
// The built-in one that is most like a GPU, or without a GPU that of a CPU.
HardwareFile nearest_hardware(const std::optional<Gpu>& gpu);

}  // namespace shardwise
