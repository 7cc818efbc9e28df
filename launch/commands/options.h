// What the command line asks for.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launch/trainer.h"

namespace shardwise {

enum class Command : uint8_t {
  train,
  eval,
  plan,
  bench,
  selftest,
  tokenize,
  generate,
  export_model,
  calibrate,
  cache,
  schema
};

struct PlanRequest {
  bool evaluation = false;  // plan an evaluation instead of training
  bool json = false;
  std::optional<int64_t> host_bytes{};  // of a whole host
  std::string trace{};
};

struct BenchRequest {
  std::vector<int> ranks{};  // in rising order; empty for as many as the job has
  int64_t steps = 10;
  bool json = false;
};

struct TokenizeRequest {
  std::string tokenizer{};
  std::vector<std::string> inputs{};
  // As the keys of these names under `data`.
  std::string chat_template{};
  std::string format{};
  std::vector<std::string> ignore_fields{};
  std::map<std::string, std::string> columns{};
  std::map<std::string, std::string> roles{};
};

struct GenerateRequest {
  std::string model{};
  std::string prompt{};
  bool chat = false;
  int64_t max_new_tokens = 100;
  std::optional<std::string> system{};
  std::optional<double> temperature{};
  int64_t top_k = 0;
  double top_p = 1;
  uint64_t seed = 42;
};

// For `generate` and `export`. Each is empty unless it was given.
struct SavedModelRequest {
  std::string base{};
  std::string quantization{};
  bool allows_other_base = false;
  std::vector<std::string> ignore_weights{};
};

struct ExportRequest {
  std::string source{};  // a checkpoint or an adapter
  bool merge = false;
  std::string type{};
};

struct CacheRequest {
  std::string folder{};
  bool clears = false;
};

struct Request {
  Command command = Command::train;
  std::vector<std::string> files{};        // the configs
  std::vector<std::string> assignments{};  // of --set
  std::optional<int> ranks{};              // to start, or to plan for
  std::string hardware{};                  // for `plan` and `bench`, in place of the key of that name
  PlanRequest plan{};
  BenchRequest bench{};
  TokenizeRequest tokenize{};
  GenerateRequest generate{};
  ExportRequest exporting{};
  SavedModelRequest saved_model{};
  CacheRequest cache{};
  std::string output{};                // that `export`, `calibrate` or `tokenize` writes
  std::string nvme_path{};             // whose disk `calibrate` measures
  bool markdown = false;               // for `schema`
  const Workload* workload = nullptr;  // of a program that brings its own model and samples
};

}  // namespace shardwise
