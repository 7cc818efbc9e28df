// Next-token prediction: the mean cross-entropy of the targets.
#include <algorithm>

#include "models/graph/parts.h"
#include "models/objectives/logits_head.h"
#include "models/objectives/objectives.h"

namespace shardwise {
namespace {

class LanguageHead final : public LogitsHead {
 public:
  using LogitsHead::LogitsHead;

  // There is no list where it would be all tokens as they stand.
  std::vector<Tensor> carve_prepared(Carver& memory, const MicroBatchSize& size) const override {
    if (size.masked == 0 && size.distinct == 0 && size.tokens % 8 == 0) return {};
    return TargetList::carve(memory, size, /*merges=*/true);
  }
  void prepare(const MicroBatch& batch) const override {
    if (const TargetList list(batch); list) list.fill(batch);
  }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    const LogitsShape its_shape = tuned_shape(tuner);
    return std::make_shared<LanguageHead>(tuner.unit, its_shape);
  }

  void lay_out(Storage& storage) const override { carve(storage); }

  void forward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    if (!pass.output) return to_loss(pass, t, pick_targets(pass, t));
    normalize(pass, t, pass.input.row_range(pass.input.rows - 1, 1));
    to_logits(pass.kernels, pass.output, pass.output, t.normed.row_range(0, 1),
              pass.weights.back().row_range(0, shape().vocabulary));
  }

  void backward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    const Tensor in = pick_targets(pass, t);
    to_loss(pass, t, in);
    to_input_gradient(pass, t, in);
  }

 private:
  void to_loss(Pass& pass, const Tensors& t, const Tensor& in) const {
    const bool backward = pass.storage.phase == Phase::backward;
    normalize(pass, t, in);
    for (int64_t first = 0; first < in.rows; first += t.logits.rows) {
      const Chunk chunk{first, std::min(t.logits.rows, in.rows - first)};
      const Tensor gradient = to_losses(pass, t, chunk, backward ? std::optional(pass.loss_weight) : std::nullopt);
      if (backward) from_logits(pass, t, chunk, gradient);
    }
    const Tensor losses = t.losses.row_range(0, in.rows);
    if (const Tensor counts = TargetList(pass.batch).counts) pass.kernels.sum_rows(losses, losses, {.factors = counts});
    pass.kernels.add_sum(pass.loss, losses);
  }
};

class LanguageModelling final : public Objective {
 public:
  LanguageModelling(std::string norm_name, const NormOptions& norm, bool tied, const LogitOptions& logits)
      : norm_name_(std::move(norm_name)), norm_(norm), tied_(tied), logits_(logits) {}

  std::string name() const override { return causal_lm_task; }
  std::vector<Input> inputs() const override { return {{targets_name}}; }

  std::shared_ptr<const Unit> make_head(Model& model) const override {
    const Parameter tokens = model.parameters.at(token_table);
    UnitBuilder head{model, {.name = "head"}};
    const LayerNorm norm = declare_norm(head, norm_name_, tokens.shape.back(), norm_);
    const Parameter own_table{
        .name = head_table_name, .shape = tokens.shape, .deviation = tokens.deviation, .is_table = true};
    head.unit.parameters.push_back(tied_ ? token_table : model.add_parameter(own_table));
    return make_language_head(head.unit, norm, tokens.shape.back(), tokens.shape.front(), logits_);
  }

 private:
  std::string norm_name_;
  NormOptions norm_;
  bool tied_;
  LogitOptions logits_;
};

}  // namespace

std::unique_ptr<Unit> make_language_head(Unit::Traits traits, const LayerNorm& norm, int64_t width, int64_t vocabulary,
                                         const LogitOptions& logits) {
  return std::make_unique<LanguageHead>(std::move(traits), LogitsShape{norm, width, vocabulary, logits});
}

std::unique_ptr<Unit> make_head_without_norm(int table, int64_t width, int64_t vocabulary, const LogitOptions& logits) {
  return std::make_unique<LanguageHead>(Unit::Traits{.name = "head", .parameters = {table}},
                                        LogitsShape{std::nullopt, width, vocabulary, logits});
}

void add_language_head(Model& model, const std::string& norm_name, const NormOptions& norm, bool tied,
                       const LogitOptions& logits) {
  model.set_objective(std::make_shared<LanguageModelling>(norm_name, norm, tied, logits));
}

}  // namespace shardwise
