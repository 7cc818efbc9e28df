// Extractive question answering. The input "answer" holds the positions of the answer's first and last token.
#include "models/layers.h"
#include "models/objectives/objectives.h"

namespace shardwise {
namespace {

// Two softmaxes over each row's tokens: for the answer's start, and for its end. The bias moves all of a softmax's
// logits alike, so the loss leaves it out and its gradient is zero.
class AnswerHead final : public Unit {
 public:
  AnswerHead(Traits traits, int64_t width) : Unit(std::move(traits)), width_(width) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase phase, Recompute /*level*/, int64_t /*row_length*/) const override {
    return (phase == Phase::backward ? 12 : 4) * static_cast<double>(width_);
  }

  void forward(Pass& pass) const override {
    to_loss(pass);
    Linear{.transposed = true}.forward(pass, pass.output, pass.input);
  }
  void backward(Pass& pass) const override {
    const Tensor gradients = to_loss(pass);
    if (pass.gradients[0]) pass.kernels.matmul(pass.gradients[0], gradients, pass.input, {.accumulate = true});
    if (pass.input_gradient)
      pass.kernels.matmul(pass.input_gradient, gradients, pass.weights[0], {.transpose_a = true});
  }

 private:
  struct Tensors {
    Tensor logits, gradients;  // [2, tokens]
    Tensor losses;             // two for each row, of which there are at most as many as tokens
  };
  static Tensors carve(Storage& storage) {
    const auto aligned_rows = [&](DType type) {
      return storage.scratch.take(type, 2, round_up(storage.tokens, 64)).column_range(0, storage.tokens);
    };
    return {aligned_rows(DType::fp32), aligned_rows(storage.type),
            storage.scratch.take(DType::fp32, 2 * storage.tokens, 1)};
  }

  // Returns the logits' gradients.
  static Tensor to_loss(Pass& pass) {
    const Tensors t = carve(pass.storage);
    pass.kernels.matmul(t.logits, pass.weights[0], pass.input, {.transpose_b = true});
    const std::span<const int32_t> offsets = pass.batch.row_offsets;
    const int64_t rows = std::ssize(offsets) - 1;
    for (int64_t row = 0; row < rows; ++row) {
      const auto of_row = [&](const Tensor& all) {
        return all.column_range(offsets[row], offsets[row + 1] - offsets[row]);
      };
      const Tensor answer = pass.batch.inputs["answer"].row_range(offsets[row], 1).reshaped(2, 1);
      pass.kernels.cross_entropy(t.losses.row_range(2 * row, 2), of_row(t.gradients), of_row(t.logits), answer,
                                 pass.loss_weight);
    }
    pass.kernels.add_sum(pass.loss, t.losses.row_range(0, 2 * rows));
    return t.gradients;
  }

  int64_t width_;
};

class AnswerSpans final : public Objective {
 public:
  explicit AnswerSpans(float deviation) : deviation_(deviation) {}

  std::string name() const override { return question_answering_task; }
  std::vector<Input> inputs() const override { return {{"answer", DType::int32, 2}}; }
  std::string row_format() const override { return "answer"; }

  std::shared_ptr<const Unit> make_head(Model& model) const override {
    const int64_t width = model.units.back()->traits().output_width;
    UnitBuilder head{model, {.name = "answer head", .output_width = 2, .skips_absent_gradients = true}, "", deviation_};
    head.linear({{"qa_outputs", 2}}, width);
    return std::make_shared<AnswerHead>(head.unit, width);
  }

 private:
  float deviation_;
};

}  // namespace

std::shared_ptr<const Objective> make_answer_spans(float deviation) { return std::make_shared<AnswerSpans>(deviation); }

}  // namespace shardwise
