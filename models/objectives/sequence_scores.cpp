// Reward models, classifiers and regression: a few layers on one token of each row give that row's scores.
#include "models/objectives/objectives.h"
#include "models/objectives/row_scores.h"
#include "runtime/sample_reader.h"
#include "runtime/tuning.h"

namespace shardwise {
namespace {

// The first of the prepared tensors.
struct PooledTokens {
  explicit PooledTokens(const MicroBatch& batch)
      : tokens(batch.prepared[0]), by_token{batch.prepared[1], batch.prepared[2]}, noise_keys(batch.prepared[3]) {}

  Tensor tokens;     // [rows, 1] int32: rows of the head's input
  RowSums by_token;  // the rows that take each of those
  Tensor noise_keys;
};

Unit::Traits as_score_head(Unit::Traits traits) {
  traits.takes_prefix_trees = true;
  return traits;
}

class ScoreHead final : public Head, public Tunable {
 public:
  ScoreHead(std::shared_ptr<const Unit> graph, int64_t width, const SequenceScoring& scoring, size_t terms)
      : Head(as_score_head(graph->traits())),
        graph_(std::move(graph)),
        width_(width),
        scoring_(scoring),
        terms_(terms) {}

  std::vector<Tensor> carve_prepared(Carver& memory, const MicroBatchSize& size) const override {
    const auto numbers = [&](int64_t count) { return memory.take(DType::int32, count, 1); };
    std::vector<Tensor> all{numbers(size.rows), numbers((size.distinct > 0 ? size.distinct : size.tokens) + 1),
                            numbers(size.rows), memory.take(DType::uint64, size.rows, 1)};
    RowFacts::carve(all, memory, size);
    return all;
  }

  void prepare(const MicroBatch& batch) const override {
    const PooledTokens pooled(batch);
    for (int64_t row = 0; row < pooled.tokens.rows; ++row) {
      const int32_t token = scoring_.takes_first_token ? batch.row_offsets[row] : batch.row_offsets[row + 1] - 1;
      *pooled.tokens.row<int32_t>(row) = batch.prefixes ? *batch.prefixes.nodes.row<int32_t>(token) : token;
      *pooled.noise_keys.row<uint64_t>(row) = *batch.noise_keys.row<uint64_t>(token);
    }
    list_members(pooled.by_token, numbers_in(pooled.tokens));
    RowFacts(batch).fill(batch);
  }

  bool may_pick_rows() const override { return true; }
  Picks picks(const MicroBatch& batch) const override {
    const PooledTokens pooled(batch);
    return {pooled.tokens.rows, pooled.by_token.offsets};
  }

  std::vector<Projection> projections() const override { return dynamic_cast<const Tunable&>(*graph_).projections(); }
  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    return std::make_shared<ScoreHead>(dynamic_cast<const Tunable&>(*graph_).tuned(tuner), width_, scoring_, terms_);
  }

  void lay_out(Storage& storage) const override {
    carve(storage, storage.all_tokens());
    Storage forward = for_graph(storage, std::min(storage.phase, Phase::forward), storage.all_tokens());
    Storage backward = for_graph(storage, storage.phase, storage.all_tokens());
    graph_->lay_out(forward);
    graph_->lay_out(backward);
    storage.saved = backward.saved;
    storage.scratch = forward.scratch.used() > backward.scratch.used() ? forward.scratch : backward.scratch;
  }
  // The graph runs on one token of a row.
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }

  void forward(Pass& pass) const override { run(pass); }
  void backward(Pass& pass) const override { run(pass); }

 private:
  struct Tensors {
    Tensor states, state_gradient;
    Tensor narrow;  // in the model's type: the scores, and later their gradient
    RowScores scores;
  };

  Tensors carve(Storage& s, int64_t rows) const {
    const int64_t classes = traits().output_width;
    return {s.scratch.take(s.type, rows, width_), s.scratch.take(s.type, rows, width_),
            s.scratch.take(s.type, rows, classes), RowScores(s, classes)};
  }

  static Storage for_graph(Storage storage, Phase phase, int64_t rows) {
    storage.phase = phase;
    storage.tokens = rows;
    storage.expanded_tokens = 0;
    return storage;
  }

  void run(Pass& pass) const {
    const PooledTokens pooled(pass.batch);
    const Tensors t = carve(pass.storage, pooled.tokens.rows);
    pass.kernels.embed(t.states, pass.input, pooled.tokens, /*accumulate=*/false);
    Pass inner = pass;
    inner.batch = {.noise_keys = pooled.noise_keys};
    inner.storage = for_graph(pass.storage, std::min(pass.storage.phase, Phase::forward), t.states.rows);
    inner.input = t.states;
    inner.output = t.narrow;
    graph_->forward(inner);

    SampleLoss loss = scoring_.loss;
    loss.gradient = pass.loss_weight;
    const SampleScores scored = t.scores.of(pass.batch, loss);
    pass.kernels.convert(scored.scores, t.narrow);
    pass.kernels.score_samples(scored, loss);
    t.scores.report(pass, loss, terms_);
    if (pass.storage.phase != Phase::backward) return;

    pass.kernels.convert(t.narrow, scored.gradient);
    inner.storage = for_graph(pass.storage, Phase::backward, t.states.rows);
    inner.output_gradient = t.narrow;
    inner.input_gradient = pass.input_gradient ? t.state_gradient : Tensor{};
    graph_->backward(inner);
    pass.unwritten = inner.unwritten;
    if (pass.input_gradient) pass.kernels.sum_rows(pass.input_gradient, t.state_gradient, pooled.by_token);
  }

  std::shared_ptr<const Unit> graph_;
  int64_t width_;
  SequenceScoring scoring_;
  size_t terms_;
};

class SequenceScores final : public Objective {
 public:
  explicit SequenceScores(SequenceScoring scoring) : scoring_(std::move(scoring)) {}

  std::string name() const override { return is_reward() ? reward_task : classification_task; }
  std::vector<Input> inputs() const override { return {{label_name, DType::fp32}}; }
  // In the order of RewardTerm and ClassTerm. A sample with a label counts one target.
  std::vector<LossTerm> terms() const override {
    std::vector<LossTerm> all{{"loss"}};
    if (scoring_.loss.kind != SampleLoss::Kind::regression) all.push_back({"accuracy", Divisor::targets, /*weight=*/0});
    if (is_reward()) all.insert(all.end(), {{"margin", Divisor::targets, 0}, {"mean_reward", Divisor::targets, 0}});
    return all;
  }

  std::shared_ptr<const Unit> make_head(Model& model) const override {
    const int64_t width = model.units.back()->traits().output_width;
    UnitGraph graph(model, {.name = "head"}, "", scoring_.deviation);
    graph.finish(scoring_.layers(graph, graph.input()));
    auto head = std::make_shared<ScoreHead>(model.units.back(), width, scoring_, terms().size());
    model.units.pop_back();
    return head;
  }

 private:
  bool is_reward() const { return scoring_.loss.kind == SampleLoss::Kind::reward; }

  SequenceScoring scoring_;
};

}  // namespace

std::shared_ptr<const Objective> make_sequence_scores(SequenceScoring scoring) {
  return std::make_shared<SequenceScores>(std::move(scoring));
}

}  // namespace shardwise
