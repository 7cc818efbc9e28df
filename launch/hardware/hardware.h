// Which back end a run takes, and which GPU each rank gets.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "launch/config/settings.h"
#include "launch/hardware/hardware_file.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/gpu.h"
#include "runtime/model.h"

namespace shardwise {

struct Hardware {
  InstructionSet cpu{};
  std::string cpu_name{};              // for people: its instructions, or the name in a hardware file
  std::optional<Gpu> gpu{};            // this rank's; a plan's has at most a name
  const CudaModule* module = nullptr;  // loaded only for a run on a GPU
  bool bf16_matmul = false;            // on every rank
  std::string reason{};                // for the choice, if it was left to shardwise
  std::string warning{};               // if that choice is the CPU, on a host that seems to have GPUs

  // Whether `tf32` changes how matrices of a type are multiplied.
  bool has_tf32(DType type = DType::fp32) const;
  // A GPU does some 300 FLOPs in the time that it takes to read a byte.
  int64_t efficient_rows() const { return gpu ? 1024 : Storage{}.efficient_rows; }
  int64_t workspace_bytes(const KernelNeeds& needs, int threads) const;
  // "cuda (Tesla T4, sm_75, 14.56 GiB)"
  std::string describe() const;
};

// Every rank calls it, and all take the same back end.
Hardware claim_hardware(const Settings& settings, const CudaSource& cuda, Communicator& communicator);

// What `plan` assumes. It asks for a driver at most, and without a file takes a GPU to have bf16.
Hardware planned_hardware(const Settings& settings, const CudaSource& cuda, const std::optional<HardwareFile>& file);

}  // namespace shardwise
