// The commands, each with its own options. A failure that all ranks know of is thrown as a SharedError.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launch/inputs/open_model.h"
#include "launch/output/console.h"
#include "runtime/communicator.h"

namespace shardwise {

// Every rank calls these.

// Returns false if the run has saved and stopped before its end.
bool train_command(const Configs& configs, const Caller& caller, Communicator& communicator, Console& console);
void eval_command(const Configs& configs, const Caller& caller, Communicator& communicator, Console& console);

struct BenchOptions {
  Configs configs{};
  std::vector<int> ranks{};  // in rising order. If it is empty, as many as the job has
  std::string hardware{};
  int64_t steps = 10;
  bool json = false;
};
void bench_command(const BenchOptions& options, const Caller& caller, Communicator& communicator, Console& console);

void selftest_command(const std::vector<std::string>& assignments, Communicator& communicator, Console& console);

struct CalibrateOptions {
  std::vector<std::string> assignments{};
  std::string output{};
  std::string nvme_path{};
};
void calibrate_command(const CalibrateOptions& options, Communicator& communicator, Console& console);

// The commands below run in one process, which may use `cores` cores.

struct PlanCommandOptions {
  Configs configs{};
  PlanOptions plan{};  // but for the next two
  std::vector<std::string> hardware{};
  std::vector<int> ranks{1};
  std::optional<double> tokens{};
  std::map<std::string, double> prices{};  // of one card for an hour
  bool json = false;
};
void plan_command(const PlanCommandOptions& options, const Caller& caller, int cores, Console& console);

// What plan_command() does for several cards or numbers of ranks.
void rental_command(const PlanCommandOptions& options, const Caller& caller, int cores, Console& console);

struct ReportOptions {
  std::vector<std::string> runs{};
  std::string output{};
};
void report_command(const ReportOptions& options, int cores, Console& console);

struct TokenizeOptions {
  std::string tokenizer{};
  std::vector<std::string> inputs{};
  std::string output{};
  // As the keys of these names under `data`.
  std::string chat_template{};
  std::string format{};
  std::vector<std::string> ignore_fields{};
  std::map<std::string, std::string> columns{};
  std::map<std::string, std::string> roles{};
};
void tokenize_command(const TokenizeOptions& request, int cores, Console& console);

struct GenerateOptions {
  std::string model{};
  SavedModelOptions saved{};
  std::string prompt{};
  std::string conversations{};  // a file, in place of the prompt
  bool chat = false;
  int64_t max_new_tokens = 100;
  std::optional<std::string> system{};
  std::optional<double> temperature{};
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 42;
};
void generate_command(const GenerateOptions& request, int cores);

struct ExportOptions {
  std::string source{};  // a checkpoint or an adapter
  std::string output{};
  SavedModelOptions saved{};
  bool merge = false;
  std::string type{};
};
void export_command(const ExportOptions& request, const Caller& caller, Console& console);

struct CacheOptions {
  std::string folder{};
  bool clears = false;
};
void cache_command(const CacheOptions& options, Console& console);

void schema_command(bool markdown, Console& console);

}  // namespace shardwise
