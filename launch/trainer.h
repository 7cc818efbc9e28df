// The library's entry point: trains, evaluates and plans, under every strategy that a config can ask for.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch/observer.h"
#include "runtime/model.h"
#include "runtime/optimizer.h"
#include "runtime/samples.h"

namespace shardwise {

// A model and samples of your own. Every rank makes the same one.
struct Workload {
  std::string name{};  // for messages, and as the model_type of a saved config.json
  Model model{};
  const Samples* train = nullptr;
  const Samples* eval = nullptr;
  PredictionSink on_prediction{};                // optional, for Trainer::evaluate and the command `eval`
  std::shared_ptr<const Optimizer> optimizer{};  // optional, in place of AdamW
};

// As on the command line: later files override earlier ones, and assignments such as "max_steps=10" override all.
struct Configs {
  std::vector<std::string> files{};
  std::vector<std::string> assignments{};
};

struct TrainingResult {
  enum class Ending : uint8_t { finished, already_finished, stopped };

  Ending ending = Ending::finished;
  int64_t step = 0;            // that the run has reached
  Metrics metrics{};           // "loss" of this call's last step, and the figures of its last evaluation
  std::string final_folder{};  // empty if the run was stopped
};

struct EvaluationResult {
  Metrics metrics{};  // "eval_loss" comes first
  int64_t targets = 0;
};

struct PlanOptions {
  int ranks = 1;
  std::string hardware{};               // a hardware file or a built-in name, in place of the key `hardware`
  bool evaluation = false;              // plans an evaluation instead of training
  std::optional<int64_t> host_bytes{};  // the RAM of a whole host
  std::string trace{};                  // a file for the predicted step, as a Chrome trace
};

struct PlanResult {
  // The arenas of the largest rank.
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  int64_t disk_bytes = 0;
  std::optional<double> step_seconds{};  // predicted, if there is a hardware file or the planner has chosen
  std::string report{};                  // for people
  std::string json{};                    // as `plan --json` prints it
  std::vector<std::string> warnings{};
  std::string strategy{};  // in one line
  double step_tokens = 0;  // of a usual step, over all ranks
  int64_t steps = 0;       // of the whole run, if that is known
};

class Error : public std::runtime_error {
 public:
  Error(const std::string& message, bool bad_input, bool on_all_ranks)
      : std::runtime_error(message), bad_input_(bad_input), on_all_ranks_(on_all_ranks) {}

  // Whether a config, a data file or a model's folder is at fault.
  bool bad_input() const { return bad_input_; }
  // It is false only if the ranks can no longer agree, as after a network's or a GPU's failure. The Trainer then takes
  // no further call, and ends the whole job when it is destroyed.
  bool on_all_ranks() const { return on_all_ranks_; }

 private:
  bool bad_input_;
  bool on_all_ranks_;
};

class Bridge;
class Communicator;

// One for each process, since it starts and ends MPI. Every rank makes the same calls.
class Trainer {
 public:
  Trainer();
  // For the Python package, which has a `bridge` to PyTorch.
  explicit Trainer(const Bridge* bridge);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // train, evaluate and plan throw an Error, print nothing, and give back the signal handlers that they take over. They
  // run on the ranks that mpirun or srun has started, or else on one. Without a `workload`, the configs name the model
  // and data.
  TrainingResult train(const Configs& configs, const Workload* workload = nullptr, const Observer& observer = {});
  EvaluationResult evaluate(const Configs& configs, const Workload* workload = nullptr, const Observer& observer = {});
  // It involves no other rank, and reads no weights.
  static PlanResult plan(const Configs& configs, const Workload* workload = nullptr, const PlanOptions& options = {},
                         const Bridge* bridge = nullptr);

  // The whole command line. `arguments` are those of the shardwise program, such as {"train", "config.json", "--set",
  // "max_steps=10"}, and the result is its exit status. Errors are printed and not thrown.
  int run(const Workload& workload, const std::vector<std::string>& arguments);

  int rank();

 private:
  friend class Session;

  Communicator& ranks();

  const Bridge* bridge_ = nullptr;
  std::unique_ptr<Communicator> communicator_;
  bool is_broken_ = false;
};

}  // namespace shardwise
