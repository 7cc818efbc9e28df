#include "models/layers.h"

#include <algorithm>

namespace shardwise {
namespace {

// The vocabulary is padded to this with rows of zeros, since cuBLAS is much slower on odd sizes. The softmax leaves
// those out.
constexpr int64_t vocabulary_multiple = 64;

// The loss goes a chunk of tokens at a time, so that the logits are never whole. They stay in fp32: a trained model's
// lie near 100, where bf16 has steps of a half.
struct HeadTensors {
  HeadTensors(Storage& storage, int64_t width, int64_t vocabulary, bool capped) {
    const int64_t rows = round_up(storage.tokens, 8);  // the most entries of a TargetList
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
  Tensor capped_logits;                       // likewise, with soft-capping
};

// Only the tokens that have a target go through it, where the micro-batch lists them.
class LanguageHead final : public Unit {
 public:
  LanguageHead(Traits traits, const LayerNorm& norm, int64_t width, int64_t vocabulary, const LogitOptions& options)
      : Unit(std::move(traits)), norm_(norm), width_(width), vocabulary_(vocabulary), options_(options) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase phase, Recompute /*level*/, int64_t /*row_length*/) const override {
    return 2 * static_cast<double>((phase == Phase::backward ? 3 : 1) * width_ * vocabulary_);
  }

  void forward(Pass& pass) const override {
    const HeadTensors t = carve(pass.storage);
    if (!pass.output) return to_loss(pass, t, pick_targets(pass, t));
    const Tensor state = t.normed.row_range(0, 1);
    norm_.forward(pass, state, t.statistics.row_range(0, 1), pass.input.row_range(pass.input.rows - 1, 1));
    to_logits(pass.kernels, pass.output, pass.output, state, pass.weights.back().row_range(0, vocabulary_));
  }

  void backward(Pass& pass) const override {
    const HeadTensors t = carve(pass.storage);
    const Tensor in = pick_targets(pass, t);
    to_loss(pass, t, in);
    if (!wants_state_gradient(pass)) return;
    const TargetList& list = pass.batch.target_list;
    const bool scatters = list && pass.input_gradient;
    const Tensor gradient = t.normed.row_range(0, in.rows);
    norm_.backward(pass, scatters ? gradient : pass.input_gradient, gradient, in, t.statistics.row_range(0, in.rows),
                   {});
    if (!scatters) return;
    pass.kernels.zero(t.normed.row_range(in.rows, 1));  // the place of every token without a target
    pass.kernels.embed(pass.input_gradient, t.normed.row_range(0, in.rows + 1), list.places, /*accumulate=*/false);
  }

 private:
  bool is_capped() const { return options_.cap > 0; }
  HeadTensors carve(Storage& storage) const { return {storage, width_, vocabulary_, is_capped()}; }

  // With soft-capping, `products` are left with the argument of tanh. Without, they are the logits' own memory.
  void to_logits(LayerKernels& kernels, const Tensor& logits, const Tensor& products, const Tensor& states,
                 const Tensor& table) const {
    kernels.matmul(products, states, table,
                   {.transpose_b = true, .scale = options_.scale / (is_capped() ? options_.cap : 1)});
    if (!is_capped()) return;
    kernels.activate(logits, products, Activation::tanh);
    kernels.dropout_add(logits, logits, {}, {.scale = options_.cap});
  }

  static bool wants_state_gradient(const Pass& pass) {
    const auto present = [](const Tensor& gradient) { return static_cast<bool>(gradient); };
    return pass.input_gradient || std::any_of(pass.gradients.begin(), pass.gradients.end() - 1, present);
  }

  static Tensor pick_targets(Pass& pass, const HeadTensors& t) {
    const TargetList& list = pass.batch.target_list;
    if (!list) return pass.input;
    const Tensor picked = t.picked.row_range(0, list.tokens.rows);
    pass.kernels.embed(picked, pass.input, list.tokens, /*accumulate=*/false);
    return picked;
  }

  // In backward, `normed` becomes its own gradient.
  void to_loss(Pass& pass, const HeadTensors& t, const Tensor& in) const {
    LayerKernels& kernels = pass.kernels;
    const Tensor& targets = pass.batch.target_list ? pass.batch.target_list.targets : pass.batch.inputs["targets"];
    const size_t table = pass.weights.size() - 1;
    const bool backward = pass.storage.phase == Phase::backward;
    norm_.forward(pass, t.normed.row_range(0, in.rows), t.statistics.row_range(0, in.rows), in);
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

  LayerNorm norm_;
  int64_t width_;
  int64_t vocabulary_;
  LogitOptions options_;
};

}  // namespace

void Linear::forward(Pass& pass, const Tensor& out, const Tensor& in, const Tensor& residual,
                     const Dropout& dropout) const {
  const bool drops = dropout.changes_values();
  pass.kernels.matmul(out, in, pass.weights[first],
                      {.transpose_b = transposed,
                       .bias = has_bias ? pass.weights[first + 1] : Tensor{},
                       .residual = drops ? Tensor{} : residual});
  if (drops) pass.kernels.dropout_add(out, out, residual, dropout);
}

void Linear::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in) const {
  backward_to_weights(pass, out_gradient, in);
  if (in_gradient) backward_to_input(pass, in_gradient, out_gradient);
}

void Linear::backward_to_input(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient,
                               const Tensor& residual_gradient) const {
  pass.kernels.matmul(in_gradient, out_gradient, pass.weights[first],
                      {.transpose_b = !transposed, .residual = residual_gradient});
}

void Linear::backward_to_weights(Pass& pass, const Tensor& out_gradient, const Tensor& in) const {
  if (has_bias && pass.gradients[first + 1]) pass.kernels.add_column_sums(pass.gradients[first + 1], out_gradient);
  if (!pass.gradients[first]) return;
  pass.kernels.matmul(pass.gradients[first], transposed ? out_gradient : in, transposed ? in : out_gradient,
                      {.transpose_a = true, .accumulate = pass.accumulates(first)});
}

void LayerNorm::forward(Pass& pass, const Tensor& out, const Tensor& statistics, const Tensor& in) const {
  pass.kernels.layer_norm(out, statistics, in,
                          {pass.weights[first], rms ? Tensor{} : pass.weights[first + 1], /*centred=*/!rms, offset},
                          epsilon);
}

void LayerNorm::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in,
                         const Tensor& statistics, const Tensor& residual_gradient,
                         const NormColumnSums& column_sums) const {
  pass.kernels.layer_norm_backward(
      in_gradient, {pass.gradients[first], rms ? Tensor{} : pass.gradients[first + 1], /*centred=*/!rms, offset},
      out_gradient, in, statistics, pass.weights[first], residual_gradient, column_sums);
}

size_t UnitBuilder::add(Parameter parameter) {
  parameter.name.insert(0, prefix);
  for (Parameter::Part& part : parameter.parts) part.name.insert(0, prefix);
  unit.parameters.push_back(model.add_parameter(std::move(parameter)));
  return unit.parameters.size() - 1;
}

LayerNorm UnitBuilder::norm(const std::string& name, int64_t width, float epsilon, bool rms) {
  const size_t first = add({.name = name + ".weight", .shape = {width}, .mean = 1});
  if (!rms) add({.name = name + ".bias", .shape = {width}});
  return {first, epsilon, rms};
}

Linear UnitBuilder::linear(const std::vector<Parameter::Part>& projections, int64_t inputs, bool has_bias) {
  const auto joined = [&](const char* suffix, std::vector<int64_t> shape, float its_deviation) {
    Parameter whole{.name = projections.at(0).name + suffix, .shape = std::move(shape), .deviation = its_deviation};
    for (const auto& [name, rows] : projections) {
      whole.parts.push_back({name + suffix, rows});
      whole.shape.front() += rows;
    }
    return whole;
  };
  const size_t first = add(joined(".weight", {0, inputs}, deviation));
  if (has_bias) add(joined(".bias", {0}, 0));
  return {first, has_bias, /*transposed=*/true};
}

void attend(Pass& pass, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv, const Attention& attention) {
  if (pass.cache != nullptr) return pass.cache->attend(pass.kernels, out, logsumexp, qkv, attention);
  pass.kernels.attend(out, logsumexp, qkv, attention);
}

std::unique_ptr<Unit> make_language_head(Unit::Traits traits, const LayerNorm& norm, int64_t width, int64_t vocabulary,
                                         const LogitOptions& logits) {
  traits.logits = vocabulary;
  traits.overwrites_gradients = true;
  traits.last_parameter_rows_multiple = vocabulary_multiple;
  traits.targets = "targets";
  traits.skips_absent_gradients = true;
  return std::make_unique<LanguageHead>(std::move(traits), norm, width, vocabulary, logits);
}

}  // namespace shardwise
