// What depends on the kind of problem that a model is trained for: the data that it reads, and what `eval` makes of its
// predictions.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launch/inputs/data_config.h"
#include "runtime/communicator.h"

namespace shardwise {

// Both members are optional.
struct Predictions {
  PredictionSink sink{};
  // Every rank calls it after the evaluation. It returns a line for the console.
  std::function<std::string(const Path& output_dir, Communicator&)> write{};
};

class Task {
 public:
  virtual ~Task() = default;

  virtual Data open_data(const Settings& settings, const DataRequest& request) const = 0;
  virtual Predictions predictions_for(const Samples& /*rows*/) const { return {}; }
};

// For a built-in model's objective, or for a program's own `workload`.
std::unique_ptr<const Task> read_task(const Settings& settings, const ModelDescription& model,
                                      const Workload* workload);

}  // namespace shardwise
