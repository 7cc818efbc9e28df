// Next-token prediction, and its head: a norm, the logits, and cross-entropy against the input "targets".
#include <algorithm>

#include "models/graph/parts.h"
#include "models/objectives/objectives.h"
#include "runtime/error.h"
#include "runtime/objective.h"

namespace shardwise {
namespace {

constexpr const char* targets_name = "targets";
// cuBLAS is fastest where every dimension is a multiple of 16 bytes.
constexpr int64_t target_multiple = 8;

// The tokens of a micro-batch that have a target, in their order. Entries with no_target pad the list to a multiple of
// 8. There is no list where it would be all tokens as they stand.
struct TargetList {
  explicit TargetList(const MicroBatch& batch) {
    if (!batch.prepared.empty())
      std::tie(tokens, targets, places) = std::tie(batch.prepared[0], batch.prepared[1], batch.prepared[2]);
  }
  explicit operator bool() const { return static_cast<bool>(tokens); }

  Tensor tokens;   // [entries, 1] int32
  Tensor targets;  // [entries, 1] int32
  Tensor places;   // [all tokens, 1] int32: each token's entry, or the number of entries for a token without a target
};

// The vocabulary is padded to this with rows of zeros, since cuBLAS is much slower on odd sizes. The softmax leaves
// the padding out.
constexpr int64_t vocabulary_multiple = 64;

// The loss goes a chunk of tokens at a time, so that the logits are never whole. They stay in fp32: a trained model's
// lie near 100, where bf16 has steps of a half.
struct HeadTensors {
  HeadTensors(Storage& storage, int64_t width, int64_t vocabulary, bool capped) {
    const int64_t rows = round_up(storage.tokens, target_multiple);  // the most entries of a TargetList
    picked = storage.scratch.take(storage.type, rows, width);
    statistics = storage.scratch.take(DType::fp32, rows, 2);
    normed = storage.scratch.take(storage.type, rows + 1, width);
    losses = storage.scratch.take(DType::fp32, rows, 1);
    // Each chunk goes through the whole weight and its gradient, so a short one would be bound by memory.
    const int64_t chunk = std::max(storage.efficient_rows, std::min<int64_t>(round_up(rows / 4, 256), 4096));
    logits = storage.scratch.take(DType::fp32, std::min(rows, chunk), round_up(vocabulary, vocabulary_multiple));
    if (capped) capped_logits = storage.scratch.take(DType::fp32, logits.rows, logits.columns);
  }

  Tensor picked, statistics, normed, losses;  // [tokens, ...]
  Tensor logits;                              // [chunk, padded vocabulary]
  Tensor capped_logits;                       // of the same shape, and only with soft-capping
};

// Only the tokens that have a target go through the head.
class LanguageHead final : public Head, public Tunable {
 public:
  LanguageHead(Traits traits, std::optional<LayerNorm> norm, int64_t width, int64_t vocabulary,
               const LogitOptions& options, int backward_matmuls = 3)
      : Head(std::move(traits)),
        norm_(norm),
        width_(width),
        vocabulary_(vocabulary),
        options_(options),
        backward_matmuls_(backward_matmuls) {}

  int64_t table_rows_multiple() const override { return vocabulary_multiple; }
  int64_t chunked_bytes_per_token() const override { return vocabulary_ * size_of(DType::fp32); }

  std::vector<Tensor> carve_prepared(Carver& memory, int64_t tokens, std::optional<int64_t> masked) const override {
    if (masked == 0 && tokens % target_multiple == 0) return {};
    const int64_t entries = round_up(std::max<int64_t>(1, tokens - masked.value_or(0)), target_multiple);
    return {memory.take(DType::int32, entries, 1), memory.take(DType::int32, entries, 1),
            memory.take(DType::int32, tokens, 1)};
  }

  void prepare(const MicroBatch& batch, int64_t masked) const override {
    const TargetList list(batch);
    if (!list) return;
    const Tensor& targets = batch.inputs[targets_name];
    const auto entries = static_cast<int32_t>(list.tokens.rows);
    std::fill_n(list.tokens.row<int32_t>(), entries, 0);
    std::fill_n(list.targets.row<int32_t>(), entries, no_target);
    int32_t listed = 0;
    for (int32_t token = 0; token < targets.rows; ++token) {
      const int32_t target = *targets.row<int32_t>(token);
      *list.places.row<int32_t>(token) = target == no_target ? entries : listed;
      if (target == no_target) continue;
      if (listed == targets.rows - masked)
        refuse("the shapes of a micro-batch's samples count {} masked tokens, but fewer have no_target.", masked);
      *list.tokens.row<int32_t>(listed) = token;
      *list.targets.row<int32_t>(listed++) = target;
    }
  }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    const size_t table = tuner.unit.parameters.size() - 1;
    if (tuner.tuning.unties_head) {
      const Parameter own{.name = head_table_name, .shape = tuner.parameter(table).shape, .is_table = true};
      tuner.unit.parameters.pop_back();
      tuner.add(own);
    }
    bool to_states = tuner.wants_input_gradient;
    for (size_t slot = 0; slot < table; ++slot) to_states = to_states || !tuner.parameter(slot).frozen;
    return std::make_shared<LanguageHead>(tuner.unit, norm_, width_, vocabulary_, options_,
                                          1 + (to_states ? 1 : 0) + (tuner.parameter(table).frozen ? 0 : 1));
  }

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase phase, Recompute /*level*/, int64_t /*row_length*/) const override {
    return 2 * static_cast<double>((phase == Phase::backward ? backward_matmuls_ : 1) * width_ * vocabulary_);
  }

  void forward(Pass& pass) const override {
    const HeadTensors t = carve(pass.storage);
    if (!pass.output) return to_loss(pass, t, pick_targets(pass, t));
    const Tensor state = t.normed.row_range(0, 1);
    normalize(pass, t, pass.input.row_range(pass.input.rows - 1, 1));
    to_logits(pass.kernels, pass.output, pass.output, state, pass.weights.back().row_range(0, vocabulary_));
  }

  void backward(Pass& pass) const override {
    const HeadTensors t = carve(pass.storage);
    const Tensor in = pick_targets(pass, t);
    to_loss(pass, t, in);
    if (!wants_state_gradient(pass)) return;
    const TargetList list(pass.batch);
    const bool scatters = list && pass.input_gradient;
    const Tensor gradient = t.normed.row_range(0, in.rows);
    if (norm_) {
      norm_->backward(pass, scatters ? gradient : pass.input_gradient, gradient, in, t.statistics.row_range(0, in.rows),
                      {});
    } else if (!scatters) {
      pass.kernels.convert(pass.input_gradient, gradient);
    }
    if (!scatters) return;
    pass.kernels.zero(t.normed.row_range(in.rows, 1));  // the place of every token without a target
    pass.kernels.embed(pass.input_gradient, t.normed.row_range(0, in.rows + 1), list.places, /*accumulate=*/false);
  }

 private:
  bool is_capped() const { return options_.cap > 0; }
  HeadTensors carve(Storage& storage) const { return {storage, width_, vocabulary_, is_capped()}; }

  void normalize(Pass& pass, const HeadTensors& t, const Tensor& in) const {
    const Tensor out = t.normed.row_range(0, in.rows);
    if (!norm_) return pass.kernels.convert(out, in);
    norm_->forward(pass, out, t.statistics.row_range(0, in.rows), in);
  }

  // With soft-capping, `products` are left with the argument of tanh. Without, they are the logits' own memory.
  void to_logits(LayerKernels& kernels, const Tensor& logits, const Tensor& products, const Tensor& states,
                 const Tensor& table) const {
    kernels.matmul(products, states, table,
                   {.transpose_b = true, .scale = options_.scale / (is_capped() ? options_.cap : 1)});
    if (!is_capped()) return;
    kernels.activate(logits, products, Activation::tanh);
    kernels.scale(logits, logits, options_.cap);
  }

  static bool wants_state_gradient(const Pass& pass) {
    const auto present = [](const Tensor& gradient) { return static_cast<bool>(gradient); };
    return pass.input_gradient || std::any_of(pass.gradients.begin(), pass.gradients.end() - 1, present);
  }

  static Tensor pick_targets(Pass& pass, const HeadTensors& t) {
    const TargetList list(pass.batch);
    if (!list) return pass.input;
    const Tensor picked = t.picked.row_range(0, list.tokens.rows);
    pass.kernels.embed(picked, pass.input, list.tokens, /*accumulate=*/false);
    return picked;
  }

  // In backward, `normed` becomes its own gradient.
  void to_loss(Pass& pass, const HeadTensors& t, const Tensor& in) const {
    LayerKernels& kernels = pass.kernels;
    const TargetList list(pass.batch);
    const Tensor& targets = list ? list.targets : pass.batch.inputs[targets_name];
    const size_t table = pass.weights.size() - 1;
    const bool backward = pass.storage.phase == Phase::backward;
    normalize(pass, t, in);
    for (int64_t first = 0; first < in.rows; first += t.logits.rows) {
      const int64_t count = std::min(t.logits.rows, in.rows - first);
      const Tensor states = t.normed.row_range(first, count);
      const auto chunk_of = [&](const Tensor& all) {
        return all.row_range(0, count).column_range(0, pass.weights[table].rows);
      };
      const auto unpadded = [&](const Tensor& chunk) { return chunk.column_range(0, vocabulary_); };
      const Tensor products = chunk_of(t.logits);
      const Tensor logits = is_capped() ? chunk_of(t.capped_logits) : products;
      const Tensor gradients = products.narrowed(pass.storage.type);
      to_logits(kernels, logits, products, states, pass.weights[table]);
      kernels.cross_entropy(t.losses.row_range(first, count),
                            backward ? unpadded(is_capped() ? logits : gradients) : Tensor{}, unpadded(logits),
                            targets.row_range(first, count), pass.loss_weight * options_.scale);
      if (!backward) continue;
      if (is_capped()) {
        kernels.activate_backward(unpadded(logits), unpadded(products), Activation::tanh);
        kernels.convert(unpadded(gradients), unpadded(logits));
      }
      kernels.zero(gradients.column_range(vocabulary_, gradients.columns - vocabulary_));
      if (pass.gradients[table]) {
        kernels.matmul(pass.gradients[table], gradients, states,
                       {.transpose_a = true, .accumulate = pass.accumulates(table)});
      }
      if (wants_state_gradient(pass)) kernels.matmul(states, gradients, pass.weights[table], {});
    }
    kernels.add_sum(pass.loss, t.losses.row_range(0, in.rows));
  }

  std::optional<LayerNorm> norm_;
  int64_t width_;
  int64_t vocabulary_;
  LogitOptions options_;
  int backward_matmuls_;  // one for the logits, and one each for the gradients of the table and the states if needed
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
  traits.overwrites_gradients = true;
  traits.skips_absent_gradients = true;
  return std::make_unique<LanguageHead>(std::move(traits), norm, width, vocabulary, logits);
}

std::unique_ptr<Unit> make_head_without_norm(int table, int64_t width, int64_t vocabulary, const LogitOptions& logits) {
  const Unit::Traits traits{
      .name = "head", .parameters = {table}, .overwrites_gradients = true, .skips_absent_gradients = true};
  return std::make_unique<LanguageHead>(traits, std::nullopt, width, vocabulary, logits);
}

void add_language_head(Model& model, const std::string& norm_name, const NormOptions& norm, bool tied,
                       const LogitOptions& logits) {
  model.set_objective(std::make_shared<LanguageModelling>(norm_name, norm, tied, logits));
}

}  // namespace shardwise
