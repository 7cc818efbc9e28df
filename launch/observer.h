// How the library tells a program what a run is doing. The library itself prints nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace shardwise {

// Figures under the names that they have in metrics.jsonl.
using Metrics = std::vector<std::pair<std::string, double>>;

struct StepLog {
  int64_t step = 0;  // from 1
  double loss = 0;
  double gradient_norm = 0;  // before clipping
  double learning_rate = 0;
  double loss_scale = 1;
  bool skipped = false;  // The gradient was not finite, or the step had no targets.
  int64_t tokens = 0;    // of this step, over all ranks
  int64_t targets = 0;
  double seconds = 0;
  Metrics terms{};  // the mean of each loss term that has a name of its own
};

// How far some long work has come.
struct WorkDone {
  enum class Kind : uint8_t { none, tokenizing, evaluating };  // `none` says that the work has ended

  Kind kind = Kind::none;
  int64_t done = 0;  // bytes or samples
  int64_t total = 0;
  std::string file{};  // that is being tokenised
};

// Every member is optional. An exception from one ends the run on all ranks.
struct Observer {
  // These are called on rank 0 only, on the thread that has called the library.
  std::function<void(const std::string& text)> on_message{};
  std::function<void(const std::string& text)> on_warning{};
  std::function<void(const WorkDone&)> on_progress{};
  // Before the first step: the step at which the run will end, and the config's logging_steps.
  std::function<void(int64_t last_step, int64_t logging_steps)> on_start{};
  std::function<void(const StepLog&)> on_step{};
  std::function<void(int64_t step, const Metrics&)> on_evaluation{};
  std::function<void(int64_t step, const std::string& folder)> on_checkpoint{};

  // Any rank may return true, and then all save and stop as they do on a signal. It is called from any thread,
  // and only if all ranks see output_dir.
  std::function<bool()> should_stop{};
};

}  // namespace shardwise
