// An evaluation's losses, under the names that the Hugging Face Trainer gives them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "sharding/engine.h"

namespace shardwise {

inline std::string loss_name(const std::string& set) { return "eval_" + set + "_loss"; }

// "eval_loss" is over all targets, and comes first. With several sets, "eval_NAME_loss" follows for each.
using NamedLosses = std::vector<std::pair<std::string, double>>;

inline NamedLosses named_losses(const Outcome& outcome, const std::vector<std::string>& set_names) {
  NamedLosses losses{{"eval_loss", outcome.loss}};
  for (size_t set = 0; set < outcome.part_losses.size(); ++set)
    losses.emplace_back(loss_name(set_names.at(set)), outcome.part_losses[set]);
  return losses;
}

}  // namespace shardwise
