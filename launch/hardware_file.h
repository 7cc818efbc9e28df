// Hardware files: a machine's figures, for predicting a step's time. docs/planning.md has their keys.
#pragma once

#include <optional>
#include <string>

#include "runtime/gpu.h"
#include "runtime/json.h"
#include "runtime/machine.h"

namespace shardwise {

struct HardwareFile {
  std::string name{};
  Machine machine{};
  std::optional<int64_t> device_limit{};  // what CUDA and NCCL leave of a GPU
  std::optional<int64_t> host_bytes{};    // of a whole host
};

HardwareFile read_hardware(const Json& figures, const std::string& source);
// A file, or the name of one of those in configs/hardware, which are built in.
HardwareFile open_hardware(const std::string& path_or_name);
// The built-in one that is most like a GPU, or with none, a processor's.
HardwareFile nearest_hardware(const std::optional<Gpu>& gpu);

}  // namespace shardwise
