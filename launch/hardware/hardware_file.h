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
  std::optional<double> tf32_attention_flops_per_s{};
  std::optional<int64_t> device_bytes{};
  int64_t reserved_bytes = 0;           // what CUDA and its libraries take of the GPU's memory
  int64_t nccl_reserved_bytes = 0;      // what NCCL takes on top of that, with several ranks
  std::optional<int64_t> host_bytes{};  // of a whole host

  // The GPU memory that is left for the device arena.
  std::optional<int64_t> device_limit(int ranks) const;
};

HardwareFile read_hardware(const Json& figures, const std::string& source);
// A file, or the name of one of those in configs/hardware, which are built in.
HardwareFile open_hardware(const std::string& path_or_name);
std::vector<std::string> built_in_hardware();
// The built-in file that is most like `gpu`, or the CPU's file if there is no GPU.
HardwareFile nearest_hardware(const std::optional<Gpu>& gpu);

}  // namespace shardwise
