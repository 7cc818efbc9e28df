// The files that a model's objective reads and writes: its data, and what `eval` makes of its predictions.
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

// A `workload` brings its own samples. Otherwise the objective says which format the rows have.
Data open_data(const Settings& settings, const DataRequest& request, const Workload* workload);

Predictions predictions_for(const Settings& settings, const ModelDescription& model, const Workload* workload,
                            const Samples& rows);

}  // namespace shardwise
