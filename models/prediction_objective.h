// The quick way to a loss of your own: build the head on a graph, and score its predictions.
#pragma once

#include <memory>
#include <vector>

#include "models/unit_graph.h"
#include "runtime/objective.h"

namespace shardwise {

// One micro-batch's predictions. Every tensor is fp32, has a row for each token, and lies on the pass's device.
struct Scoring {
  const Pass& pass;
  Tensor predictions{};
  // A [tokens, 1] of zeros for each of the objective's terms. What is written there is added to the term.
  std::vector<Tensor> terms{};
  // Zeros, and absent in an evaluation. It must get the derivative of each term's values by the predictions, times that
  // term's TermSum::gradient. For the first term that factor is pass.loss_weight.
  Tensor gradient{};
};

class PredictionObjective : public Objective {
 public:
  // Appends the head's layers to a graph, and returns their result. `x` is the output of the unit before.
  virtual Value predict(UnitGraph& graph, Value x) const = 0;
  virtual void score(const Scoring& scoring) const = 0;

  std::shared_ptr<const Unit> make_head(Model& model) const final;
};

}  // namespace shardwise
