// The keys that choose a model's task, and a classifier's labels.
#pragma once

#include <optional>

#include "data/files/options.h"
#include "launch/inputs/model_source.h"
#include "models/objectives/tasks.h"

namespace shardwise {

struct StatedTask : TaskOptions {
  bool data_decides_labels = false;
  bool replaces_stored_head = false;
};

// Takes the keys about labels out of `overrides`, which the family then need not know. `found` are the labels of the
// data, once that has been read.
StatedTask read_task(const Settings& settings, const ModelSource& source, ModelOverrides& overrides,
                     const std::vector<std::string>& found);

// The names of the classes, or one name for a regression. It refuses labels that the model cannot take.
std::vector<std::string> settle_labels(const Settings& settings, const ModelDescription& model,
                                       const FoundLabels& of_training, const FoundLabels& found);
ClassNumbers number_classes(const std::vector<std::string>& labels);

}  // namespace shardwise
