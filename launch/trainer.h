// Runs shardwise's commands on a model and samples of your own, under every strategy that a config can ask for.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/model.h"
#include "runtime/optimizer.h"
#include "runtime/samples.h"

namespace shardwise {

// Every rank makes the same one.
struct Workload {
  std::string name{};  // for messages, and as the model_type of a saved config.json
  Model model{};
  const Samples* train = nullptr;
  const Samples* eval = nullptr;
  PredictionSink on_prediction{};                // optional, for the command `eval`
  std::shared_ptr<const Optimizer> optimizer{};  // optional, in place of AdamW
};

class Communicator;

// One for each process, since it starts and ends MPI.
class Trainer {
 public:
  Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // `arguments` are those of the shardwise program, such as {"train", "config.json", "--set", "max_steps=10"}, and
  // the result is its exit status. Errors are printed and not thrown. One that only this rank knows of ends the job.
  int run(const Workload& workload, const std::vector<std::string>& arguments);

 private:
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace shardwise
