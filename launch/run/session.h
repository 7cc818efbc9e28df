// A run whose steps a Python program takes itself, with a module and batches of its own. The batches stay in Python,
// and the module finds each by the place of its first sample.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "launch/trainer.h"

namespace shardwise {

// The file by which a session's checkpoints differ from others.
constexpr const char* session_note_name = "engine.json";

// Every rank makes every call. They throw an Error, and after one from a step no other step can follow.
class Session {
 public:
  using Files = std::map<std::string, std::string>;  // by name

  struct Status {
    int rank = 0;
    int ranks = 1;
    int64_t micro_batch = 1;
    int64_t accumulation = 1;
    int64_t last_step = 0;  // 0 if the config sets none
    uint64_t seed = 0;
    int64_t step = 0;
    int64_t samples = 0;  // the place of the next step's first sample
  };

  // `bridge` builds the program's module, whose example batch has `example_rows` rows.
  Session(Trainer& trainer, const Configs& configs, const Bridge& bridge, int64_t example_rows, Observer observer);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  Status status() const;
  // Both return figures under the names of metrics.jsonl. An evaluation also has the "count" that its loss is a mean
  // of.
  Metrics step();
  Metrics evaluate(int64_t micro_batches);

  // Writes `folder`/checkpoint-N with the program's `files` in it, and returns that path.
  std::string save(const std::string& folder, const Files& files);
  // Takes a checkpoint, or a folder whose newest checkpoint it then takes. Returns the checkpoint's path.
  std::string load(const std::string& folder);
  // With an adapter_config.json among the `files`, the folder becomes one of PEFT's.
  std::string export_model(const std::string& folder, const Files& files);

  // For the program's own agreements between ranks. Neither needs a session.
  static std::vector<std::string> all_gather(Trainer& trainer, const std::string& bytes);
  static std::string broadcast(Trainer& trainer, const std::string& bytes);
  // Waits for the latest update. Call it before either of those two.
  void finish();

 private:
  struct State;

  template <class Call>
  static auto together(Trainer& trainer, const Call& call);

  Trainer& trainer_;
  std::unique_ptr<State> state_;
};

}  // namespace shardwise
