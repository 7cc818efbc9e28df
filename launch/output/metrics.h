// The figures of a step and of an evaluation, under the names that the Hugging Face Trainer gives them.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "launch/observer.h"
#include "sharding/engine.h"

namespace shardwise {

inline std::string loss_name(const std::string& set) { return "eval_" + set + "_loss"; }

// The mean of each loss term that has a name of its own.
inline Metrics term_metrics(const Model& model, const Outcome& outcome, const std::string& prefix = "") {
  Metrics metrics;
  for (size_t term = 0; term < model.terms.size(); ++term) {
    if (model.terms[term].name != "loss") metrics.emplace_back(prefix + model.terms[term].name, outcome.terms.at(term));
  }
  return metrics;
}

// "eval_loss" is over all targets, and comes first. "eval_SET_loss" follows for each of several sets, and then
// "eval_TERM" for each term.
inline Metrics evaluation_metrics(const Model& model, const Outcome& outcome,
                                  const std::vector<std::string>& set_names) {
  Metrics metrics{{"eval_loss", outcome.loss}};
  for (size_t set = 0; set < outcome.part_losses.size(); ++set)
    metrics.emplace_back(loss_name(set_names.at(set)), outcome.part_losses[set]);
  std::ranges::copy(term_metrics(model, outcome, "eval_"), std::back_inserter(metrics));
  return metrics;
}

}  // namespace shardwise
