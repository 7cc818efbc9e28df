// Gives a model that a family or PyTorch has built the head of another task.
#pragma once

#include <string>
#include <vector>

#include "models/description.h"

namespace shardwise {

struct TaskOptions {
  bool has_scores() const { return name == reward_task || name == classification_task; }

  std::string name = causal_lm_task;
  SampleLoss loss{};
  double sft_weight = 0;
  std::vector<std::string> labels{};  // of the classes. A reward model and a regression have one
  bool drops = true;                  // as in Model
};

// Throws InputError in words that follow "task is ..., but ".
ModelDescription for_task(ModelDescription description, const TaskOptions& task);

}  // namespace shardwise
