// From configs to a job: everything that is decided before memory is allocated.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/commands/text_commands.h"
#include "launch/config/config.h"
#include "launch/hardware/hardware.h"
#include "launch/output/monitors.h"
#include "launch/spec/data_config.h"
#include "models/description.h"
#include "sharding/planner/planner.h"
#include "sharding/training/training.h"

namespace shardwise {

// The command line.
struct Request {
  Command command = Command::train;
  std::vector<std::string> files{};
  std::vector<std::string> assignments{};
  int planned_ranks = 1;  // the rest are for `plan`
  bool plans_evaluation = false;
  bool json = false;
  std::string hardware{};
  std::string trace{};
  TokenizeRequest tokenize{};
  GenerateRequest generate{};
  std::string checkpoint{};            // for `export`
  std::string target{};                // what it or `calibrate` writes
  bool markdown = false;               // for `schema`
  const Workload* workload = nullptr;  // of a program that brings its own
};

// Every rank calls it.
Config read_config(const Request& request, Communicator& communicator);

// A rank's place in its job.
struct RankInfo {
  int rank = 0;
  int ranks = 1;
  int cores = 1;       // its share of its host
  int host_cores = 1;  // of all ranks there: one tokenises while the others wait
  Console* console = nullptr;
  int local_ranks = 0;  // ranks on its host, if they are running
};

struct Saving {
  int64_t steps = 0;
  double minutes = 0;
  int64_t kept = 0;
  bool was_asked_for = false;  // as against the defaults
};

// It stays where it is, since its parts point to each other.
struct RunSpec {
  RunSpec(const Request& request, Config its_config, std::optional<Hardware> claimed, const RankInfo& rank_info);
  // For the hardware that `plan` assumes. Without a file, the ranks share `cores`.
  RunSpec(const Request& request, int rank, int ranks, int cores)
      : RunSpec(request, {request.files, request.assignments}, std::nullopt,
                {rank, ranks, std::max(1, cores / ranks), cores}) {}
  RunSpec(const RunSpec&) = delete;
  RunSpec& operator=(const RunSpec&) = delete;

  int64_t workspace_bytes(const Strategy& strategy) const;
  Deployment deployment() const;
  // None where the time could only be told from a stand-in's figures, and nothing asked for it.
  std::optional<double> predicted_step() const;
  // Takes the planner's choice.
  void adopt(const Strategy& strategy);

  // Finds the run's length, and with it the schedule, for a run that has come so far.
  void begin_at(const TrainingState& state);

  Config config;
  std::optional<HardwareFile> hardware_file;
  Hardware hardware;
  HardwareFile figures;  // the file's, or else those of the nearest that is built in
  ModelDescription description;
  Data data;
  int threads = 1;
  std::chrono::duration<double> stall_timeout{};
  std::optional<SearchSpace> search_space;  // with `strategy` "auto"
  std::string explanation;                  // of the choice
  std::unique_ptr<const Job> job;
  std::optional<int64_t> run_samples;  // known unless the training set was not opened
  std::optional<int64_t> steps;        // likewise
  TrainingSettings training;
  MemoryLimits limits;  // those that the config states
  int64_t logging_steps = 0;
  Path output_dir;
  Saving saving;
  MonitorFolders monitors;
  bool may_resume = true;
  std::optional<std::string> resume_from;
  bool resume_with_changes = false;
  std::optional<DType> save_type;
  int64_t shard_bytes = 0;  // of final/
  std::vector<std::string> keys_without_effect;
};

}  // namespace shardwise
