// From configs to a job: everything that is decided before memory is allocated.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/data_config.h"
#include "launch/hardware.h"
#include "launch/settings.h"
#include "models/description.h"
#include "sharding/fit.h"
#include "sharding/job.h"
#include "sharding/training.h"

namespace shardwise {

// The command line.
struct Request {
  Command command = Command::train;
  std::vector<std::string> files{};
  std::vector<std::string> assignments{};
  int planned_ranks = 1;  // the rest are for `plan`
  bool plans_evaluation = false;
  bool json = false;
};

// Every rank calls it.
Settings read_settings(const Request& request, Communicator& communicator);

struct Setup {
  // `cores` is this rank's share of its host.
  Setup(const Request& request, Settings its_settings, std::optional<Hardware> claimed, int rank, int ranks, int cores);
  // For the hardware that `plan` assumes.
  Setup(const Request& request, int rank, int ranks, int cores)
      : Setup(request, {request.files, request.assignments}, std::nullopt, rank, ranks, cores) {}

  Settings settings;
  Hardware hardware;
  ModelDescription description;
  Data data;
  int threads = 1;
  std::chrono::duration<double> stall_timeout{};
  std::unique_ptr<const Job> job;
  std::optional<int64_t> run_samples;  // known unless the training set was not opened
  TrainingSettings training;
  MemoryLimits limits;  // those that the config states
  int64_t logging_steps = 0;
  Path output_dir;
  bool may_resume = true;
  std::optional<DType> save_type;
  std::vector<std::string> keys_without_effect;
};

}  // namespace shardwise
