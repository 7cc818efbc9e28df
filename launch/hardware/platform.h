// What a rank runs on: its device, its threads, and the figures by which its speed is predicted.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "launch/hardware/hardware.h"
#include "runtime/plan/simulator.h"
#include "sharding/strategy.h"

namespace shardwise {

// A rank's place in its job.
struct RankInfo {
  int rank = 0;
  int ranks = 1;
  int cores = 1;        // its share of its host's
  int host_cores = 1;   // of all ranks on its host
  int local_ranks = 0;  // on its host; 0 if the job is only planned
  Hosts hosts{};        // of a job that runs
};

struct Platform {
  int64_t workspace_bytes(const Model& model, const Strategy& strategy) const;
  Deployment deployment(const Strategy& strategy) const;
  // The GPUs, or the cores, that all ranks together keep busy.
  double processors() const;
  // Of all ranks together, by the hardware file's `matrix_flops`. None unless a file was named.
  std::optional<double> peak_flops_per_s(const Strategy& strategy) const;

  int rank = 0;
  int ranks = 1;
  Hosts hosts{};
  Hardware hardware{};
  HardwareFile figures{};
  bool figures_are_stated = false;  // otherwise they are those of the most similar built-in file
  int threads = 1;
  std::chrono::duration<double> stall_timeout{};
};

// Without `claimed` hardware, it assumes what `plan` does. `hardware_file`, if not empty, overrides the key `hardware`.
Platform read_platform(const Settings& settings, const std::optional<Hardware>& claimed,
                       const std::string& hardware_file, const RankInfo& info);

}  // namespace shardwise
