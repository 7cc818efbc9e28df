// One case of `bench`: a variant of the config, trained for a few steps on some number of ranks.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "launch/hardware/hardware_file.h"
#include "launch/inputs/run_request.h"
#include "runtime/communicator.h"

namespace shardwise {

constexpr int64_t warm_up_steps = 2;

struct PeakMemory {
  int64_t measured = 0;  // on the rank that took most
  int64_t planned = 0;   // for the arenas
};

struct Measurement {
  double tokens_per_second() const;
  double mean_step_seconds() const;
  // The standard deviation of a step's time, as a share of the mean. None for a single step.
  std::optional<double> spread() const;

  std::vector<double> step_seconds{};
  int64_t tokens = 0;  // of those steps
  int64_t batch_size = 0;
  int64_t sequence_length = 0;
  double processors = 1;  // the GPUs, or the cores, that were at work
  double mfu = 0;
  double predicted_step_seconds = 0;
  std::optional<PeakMemory> gpu_memory{};
  PeakMemory host_memory{};
  Traffic traffic{};  // of a step, on the rank that sent most
  Json plan{};

  // These are for people.
  std::string model{};
  std::string device{};
  std::string precision{};
  std::string figures{};  // what the MFU and the prediction are based on
  std::string choice{};   // of the planner, if it made one
};

// What the cases of one benchmark share.
struct BenchContext {
  RunRequest request;
  int64_t steps;
  const Observer& observer;                      // for a case's start-up
  std::function<void(double seconds)> on_start;  // is told how long a case's steps are predicted to take
  std::optional<HardwareFile> calibrated{};      // rank 0's figures for a CPU that has no hardware file
};

// Every rank calls it, and rank 0's result counts.
Measurement measure_case(const Settings& settings, BenchContext& context, Communicator& communicator);

}  // namespace shardwise
