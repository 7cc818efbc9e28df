#include "models/prediction_objective.h"

#include <algorithm>

#include "runtime/tuning.h"

namespace shardwise {
namespace {

// Runs a graph forward, scores its output, and in training runs the graph backward.
class PredictionHead final : public Unit, public Tunable {
 public:
  // The model keeps the objective alive.
  PredictionHead(const PredictionObjective& objective, std::shared_ptr<const Unit> graph)
      : Unit(graph->traits()), objective_(objective), terms_(objective.terms()), graph_(std::move(graph)) {}

  void lay_out(Storage& storage) const override {
    carve(storage);
    Storage of_forward = for_forward(storage);
    graph_->lay_out(of_forward);
    graph_->lay_out(storage);
    if (of_forward.scratch.used() > storage.scratch.used()) storage.scratch = of_forward.scratch;
  }
  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    return graph_->flops_per_token(phase, level, row_length) +
           (phase == Phase::backward ? graph_->flops_per_token(Phase::forward, level, row_length) : 0);
  }

  void forward(Pass& pass) const override { pass.kernels.convert(pass.output, score(pass).narrow); }
  void backward(Pass& pass) const override {
    const Tensors t = score(pass);
    pass.kernels.convert(t.narrow, t.gradient);
    pass.output_gradient = t.narrow;
    for (TermSum& term : pass.terms) term.sum = nullptr;  // what the graph recomputes has been counted
    graph_->backward(pass);
  }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    return std::make_shared<PredictionHead>(objective_, dynamic_cast<const Tunable&>(*graph_).tuned(tuner));
  }

 private:
  struct Tensors {
    Tensor narrow;  // in the model's type: the predictions, and later their gradient
    Tensor predictions, gradient;
    std::vector<Tensor> terms;
  };

  Tensors carve(Storage& s) const {
    const int64_t width = traits().output_width;
    Tensors t{s.scratch.take(s.type, s.tokens, width), s.scratch.take(DType::fp32, s.tokens, width), {}, {}};
    if (s.phase == Phase::backward) t.gradient = s.scratch.take(DType::fp32, s.tokens, width);
    for (size_t term = 0; term < terms_.size(); ++term) t.terms.push_back(s.scratch.take(DType::fp32, s.tokens, 1));
    return t;
  }

  static Storage for_forward(Storage storage) {
    storage.phase = std::min(storage.phase, Phase::forward);
    return storage;
  }

  Tensors score(Pass& pass) const {
    Tensors t = carve(pass.storage);
    Pass inner = pass;
    inner.storage = for_forward(pass.storage);
    inner.output = t.narrow;
    graph_->forward(inner);
    pass.kernels.convert(t.predictions, t.narrow);
    if (t.gradient) pass.kernels.zero(t.gradient);
    for (const Tensor& values : t.terms) pass.kernels.zero(values);
    objective_.score({pass, t.predictions, t.terms, t.gradient});
    for (size_t term = 0; term < terms_.size(); ++term) pass.add_to_term(terms_[term].name, t.terms[term]);
    return t;
  }

  const PredictionObjective& objective_;
  std::vector<LossTerm> terms_;
  std::shared_ptr<const Unit> graph_;
};

}  // namespace

std::shared_ptr<const Unit> PredictionObjective::make_head(Model& model) const {
  UnitGraph graph(model, {.name = "head"}, "", UnitBuilder{model}.deviation);
  graph.finish(predict(graph, graph.input()));
  auto head = std::make_shared<PredictionHead>(*this, model.units.back());
  model.units.pop_back();
  return head;
}

}  // namespace shardwise
