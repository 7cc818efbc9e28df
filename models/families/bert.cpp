#include "models/families/bert.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "models/layers.h"

namespace shardwise {
namespace {

// output = dropout(norm(word + token type + position)). Its first three parameters are those tables.
class Embedding final : public Unit {
 public:
  Embedding(Traits traits, const BertConfig& config, const LayerNorm& norm)
      : Unit(std::move(traits)), config_(config), norm_(norm) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }

  void forward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    for (size_t table = 0; table < 3; ++table)
      pass.kernels.embed(t.sum, pass.weights[table], ids(pass).at(table), table > 0);
    norm_.forward(pass, pass.output, t.statistics, t.sum);
    if (dropout(pass).probability > 0) pass.kernels.dropout_add(pass.output, pass.output, {}, dropout(pass));
  }

  void backward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    norm_.backward(pass, t.gradient, through_dropout(pass, pass.output_gradient, t.gradient, dropout(pass)), t.sum,
                   t.statistics, {});
    for (size_t table = 0; table < 3; ++table) {
      pass.kernels.embed_backward(pass.gradients[table], ids(pass).at(table), t.gradient,
                                  table == 0 ? config_.padding_id : -1);
    }
  }

 private:
  struct Tensors {
    Tensor sum, statistics, gradient;
  };
  Tensors carve(Storage& storage) const {
    Carver& home = storage.home(Recompute::block);
    return {home.take(storage.type, storage.tokens, config_.width), home.take(DType::fp32, storage.tokens, 2),
            storage.scratch.take(storage.type, storage.phase == Phase::backward ? storage.tokens : 0, config_.width)};
  }
  static std::array<Tensor, 3> ids(const Pass& pass) {
    return {pass.batch.inputs["input_ids"], pass.batch.inputs["token_type_ids"], pass.batch.positions};
  }
  Dropout dropout(const Pass& pass) const { return pass.dropout(config_.hidden_dropout, /*site=*/0); }

  BertConfig config_;
  LayerNorm norm_;
};

// A block's tensors, [tokens, ...], each kept or rebuilt as its recompute level says.
struct BlockTensors {
  BlockTensors(Storage& storage, const BertConfig& config) {
    const auto take = [&](Carver& home, int64_t columns) { return home.take(storage.type, storage.tokens, columns); };
    qkv = take(storage.home(Recompute::products), 3 * config.width);
    log_sums = storage.home(Recompute::block).take(DType::fp32, storage.tokens, config.heads);
    for (Tensor* kept : {&mixed, &sum1, &sum2}) *kept = take(storage.home(Recompute::block), config.width);
    statistics1 = storage.home(Recompute::norms).take(DType::fp32, storage.tokens, 2);
    middle = take(storage.home(Recompute::norms), config.width);
    expanded = take(storage.home(Recompute::products), config.inner_width);
    activated = take(storage.home(Recompute::activation), config.inner_width);
    statistics2 = storage.home(Recompute::block).take(DType::fp32, storage.tokens, 2);
    if (storage.phase != Phase::backward) return;

    for (Tensor* narrow : {&sum_gradient, &narrow_gradient}) *narrow = take(storage.scratch, config.width);
    if (config.hidden_dropout > 0) spare = take(storage.scratch, config.width);
    const Tensor wide = take(storage.scratch, std::max(3 * config.width, config.inner_width));
    qkv_gradient = wide.reshaped(storage.tokens, 3 * config.width);
    expanded_gradient = wide.reshaped(storage.tokens, config.inner_width);
  }

  Tensor qkv, log_sums, mixed, sum1, statistics1, middle, expanded, activated, sum2, statistics2;
  Tensor sum_gradient, narrow_gradient, spare, qkv_gradient, expanded_gradient;
};

struct BlockLayers {
  Linear to_qkv, project;
  LayerNorm norm1;
  Linear expand, contract;
  LayerNorm norm2;
};

// middle = norm(input + project(attend(input))), and output = norm(middle + contract(activate(expand(middle)))).
class Block final : public Unit {
 public:
  Block(Traits traits, const BertConfig& config, const BlockLayers& layers, uint32_t index)
      : Unit(std::move(traits)), config_(config), layers_(layers), index_(index) {}

  void lay_out(Storage& storage) const override { const BlockTensors tensors(storage, config_); }

  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    const auto product = [&](int64_t columns) { return 2 * static_cast<double>(config_.width * columns); };
    // The last norm needs its input, so level 4 repeats the last product too.
    return block_flops(phase, level,
                       {product(3 * config_.width + config_.inner_width),
                        product(2 * row_length + config_.width + config_.inner_width)});
  }

  void forward(Pass& pass) const override {
    build(pass, BlockTensors(pass.storage, config_), Recompute::block, pass.output);
  }

  void backward(Pass& pass) const override {
    const BlockTensors t(pass.storage, config_);
    const Recompute level = pass.storage.level;
    build(pass, t, level, t.narrow_gradient);

    layers_.norm2.backward(pass, t.sum_gradient, pass.output_gradient, t.sum2, t.statistics2, {});
    Tensor branch = through_dropout(pass, t.sum_gradient, t.spare, mlp_dropout(pass));
    layers_.contract.backward_to_input(pass, t.expanded_gradient, branch);
    const bool lacks_activated = level >= Recompute::activation && level < Recompute::block;
    pass.kernels.activate_backward(t.expanded_gradient, t.expanded, config_.activation,
                                   lacks_activated ? t.activated : Tensor{});
    layers_.contract.backward_to_weights(pass, branch, t.activated);
    layers_.expand.backward_to_weights(pass, t.expanded_gradient, t.middle);
    layers_.expand.backward_to_input(pass, t.narrow_gradient, t.expanded_gradient, t.sum_gradient);

    layers_.norm1.backward(pass, t.sum_gradient, t.narrow_gradient, t.sum1, t.statistics1, {});
    branch = through_dropout(pass, t.sum_gradient, t.spare, projection_dropout(pass));
    layers_.project.backward(pass, t.narrow_gradient, branch, t.mixed);
    pass.kernels.attend_backward(t.qkv_gradient, t.narrow_gradient, t.mixed, t.log_sums, t.qkv, attention(pass));
    layers_.to_qkv.backward_to_weights(pass, t.qkv_gradient, pass.input);
    layers_.to_qkv.backward_to_input(pass, pass.input_gradient, t.qkv_gradient, t.sum_gradient);
  }

 private:
  // Computes the tensors that `level` does not keep. Forward and recompute share these lines, and so their bits.
  void build(Pass& pass, const BlockTensors& t, Recompute level, const Tensor& output) const {
    if (level >= Recompute::products) layers_.to_qkv.forward(pass, t.qkv, pass.input);
    if (level >= Recompute::block) {
      pass.kernels.attend(t.mixed, t.log_sums, t.qkv, attention(pass));
      layers_.project.forward(pass, t.sum1, t.mixed, pass.input, projection_dropout(pass));
    }
    if (level >= Recompute::norms) layers_.norm1.forward(pass, t.middle, t.statistics1, t.sum1);
    if (level >= Recompute::products) layers_.expand.forward(pass, t.expanded, t.middle);
    if (level < Recompute::block) return;
    pass.kernels.activate(t.activated, t.expanded, config_.activation);
    layers_.contract.forward(pass, t.sum2, t.activated, t.middle, mlp_dropout(pass));
    layers_.norm2.forward(pass, output, t.statistics2, t.sum2);
  }

  Attention attention(const Pass& pass) const {
    const int64_t head_size = config_.width / config_.heads;
    return {.row_offsets = pass.batch.row_offsets,
            .heads = config_.heads,
            .scale = static_cast<float>(1 / std::sqrt(head_size)),
            .dropout = pass.dropout(config_.attention_dropout, 3 * index_ + 1),
            .causal = false};
  }
  Dropout projection_dropout(const Pass& pass) const { return pass.dropout(config_.hidden_dropout, 3 * index_ + 2); }
  Dropout mlp_dropout(const Pass& pass) const { return pass.dropout(config_.hidden_dropout, 3 * index_ + 3); }

  BertConfig config_;
  BlockLayers layers_;
  uint32_t index_;
};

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
    pass.kernels.matmul(pass.gradients[0], gradients, pass.input, {.accumulate = true});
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

}  // namespace

Model make_bert(const BertConfig& config) {
  const int64_t width = config.width;
  const float deviation = config.initial_deviation;
  Model model{.inputs = {{"input_ids"}, {"token_type_ids"}, {"answer", DType::int32, 2}},
              .head_size = width / config.heads,
              .heads = config.heads};

  UnitBuilder embedding{model, {.name = "embedding", .output_width = width}, "bert.embeddings."};
  embedding.add({.name = "word_embeddings.weight",
                 .shape = {config.vocabulary, width},
                 .deviation = deviation,
                 .zero_row = config.padding_id});
  embedding.add({.name = "token_type_embeddings.weight", .shape = {config.token_types, width}, .deviation = deviation});
  embedding.add({.name = "position_embeddings.weight", .shape = {config.context, width}, .deviation = deviation});
  const LayerNorm norm = embedding.norm("LayerNorm", width, config.norm_epsilon);
  model.units.push_back(std::make_unique<Embedding>(embedding.unit, config, norm));

  for (uint32_t index = 0; index < config.blocks; ++index) {
    UnitBuilder block{model,
                      {.name = "block " + std::to_string(index),
                       .output_width = width,
                       .is_block = true,
                       .overwrites_gradients = true},
                      "bert.encoder.layer." + std::to_string(index) + ".",
                      deviation};
    const BlockLayers layers{
        block.linear({{"attention.self.query", width}, {"attention.self.key", width}, {"attention.self.value", width}},
                     width),
        block.linear({{"attention.output.dense", width}}, width),
        block.norm("attention.output.LayerNorm", width, config.norm_epsilon),
        block.linear({{"intermediate.dense", config.inner_width}}, width),
        block.linear({{"output.dense", width}}, config.inner_width),
        block.norm("output.LayerNorm", width, config.norm_epsilon)};
    model.units.push_back(std::make_unique<Block>(block.unit, config, layers, index));
  }

  UnitBuilder head{model, {.name = "answer head", .output_width = 2}, "", deviation};
  head.linear({{"qa_outputs", 2}}, width);
  model.units.push_back(std::make_unique<AnswerHead>(head.unit, width));
  return model;
}

}  // namespace shardwise
