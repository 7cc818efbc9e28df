// From configs to a job: everything that is decided before memory is allocated. No collective is called here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/data_config.h"
#include "launch/settings.h"
#include "models/description.h"
#include "runtime/cpu/cpu_device.h"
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

struct Setup {
  // `cores` is this rank's share of its host.
  Setup(const Request& request, int rank, int ranks, int cores);

  Settings settings;
  Processor processor;
  ModelDescription description;
  Data data;
  int threads = 1;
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
