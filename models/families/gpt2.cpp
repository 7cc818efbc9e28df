#include "models/families/gpt2.h"

#include <algorithm>
#include <cmath>

#include "models/layers.h"

namespace shardwise {
namespace {

// Parameters: the token table [vocabulary, width] and the position table [context, width].
class Embedding final : public Unit {
 public:
  Embedding(Traits traits, const Gpt2Config& config) : Unit(std::move(traits)), config_(config) {}

  void lay_out(Storage& storage) const override { spare(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }

  void forward(Pass& pass) const override {
    pass.kernels.embed(pass.output, pass.weights[0], pass.batch.inputs["input_ids"], /*accumulate=*/false);
    pass.kernels.embed(pass.output, pass.weights[1], pass.batch.positions, /*accumulate=*/true);
    if (dropout(pass).probability > 0) pass.kernels.dropout_add(pass.output, pass.output, {}, dropout(pass));
  }

  void backward(Pass& pass) const override {
    const Tensor gradient = through_dropout(pass, pass.output_gradient, spare(pass.storage), dropout(pass));
    pass.kernels.embed_backward(pass.gradients[0], pass.batch.inputs["input_ids"], gradient);
    pass.kernels.embed_backward(pass.gradients[1], pass.batch.positions, gradient);
  }

 private:
  Dropout dropout(const Pass& pass) const { return pass.dropout(config_.embedding_dropout, /*site=*/0); }
  Tensor spare(Storage& storage) const {
    const bool needed = storage.phase == Phase::backward && config_.embedding_dropout > 0;
    return needed ? storage.scratch.take(storage.type, storage.tokens, config_.width) : Tensor{};
  }

  Gpt2Config config_;
};

// A block's tensors, [tokens, ...], each kept or rebuilt as its recompute level says.
struct BlockTensors {
  BlockTensors(Storage& storage, const Gpt2Config& config) {
    const auto take = [&](Carver& home, int64_t columns) { return home.take(storage.type, storage.tokens, columns); };
    const auto take_fp32 = [&](Carver& home, int64_t columns) {
      return home.take(DType::fp32, storage.tokens, columns);
    };
    statistics1 = take_fp32(storage.home(Recompute::norms), 2);
    normed1 = take(storage.home(Recompute::norms), config.width);
    qkv = take(storage.home(Recompute::products), 3 * config.width);
    log_sums = take_fp32(storage.home(Recompute::block), config.heads);
    mixed = take(storage.home(Recompute::block), config.width);
    middle = take(storage.home(Recompute::block), config.width);
    statistics2 = take_fp32(storage.home(Recompute::norms), 2);
    normed2 = take(storage.home(Recompute::norms), config.width);
    expanded = take(storage.home(Recompute::products), config.inner_width);
    activated = take(storage.home(Recompute::activation), config.inner_width);
    if (storage.phase != Phase::backward) return;

    narrow_gradient = take(storage.scratch, config.width);
    if (config.residual_dropout > 0) spare = take(storage.scratch, config.width);
    const Tensor wide = take(storage.scratch, std::max(3 * config.width, config.inner_width));
    qkv_gradient = wide.reshaped(storage.tokens, 3 * config.width);
    expanded_gradient = wide.reshaped(storage.tokens, config.inner_width);
  }

  Tensor statistics1, normed1, qkv, log_sums, mixed, middle, statistics2, normed2, expanded, activated;
  Tensor narrow_gradient, spare, qkv_gradient, expanded_gradient;
};

// middle = input + project(attend(norm(input))), and output = middle + contract(activate(expand(norm(middle)))).
class Block final : public Unit {
 public:
  Block(Traits traits, const Gpt2Config& config, uint32_t index)
      : Unit(std::move(traits)), config_(config), index_(index) {}

  void lay_out(Storage& storage) const override { const BlockTensors tensors(storage, config_); }

  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    const auto product = [&](int64_t columns) { return 2 * static_cast<double>(config_.width * columns); };
    // Causal attention is half of two products.
    return block_flops(phase, level,
                       {product(3 * config_.width + config_.inner_width), product(row_length + config_.width),
                        product(config_.inner_width)});
  }

  void forward(Pass& pass) const override {
    const BlockTensors t(pass.storage, config_);
    build(pass, t, Recompute::block);
    pass.kernels.activate(t.activated, t.expanded, config_.activation);
    contract_.forward(pass, pass.output, t.activated, t.middle, mlp_dropout(pass));
  }

  void backward(Pass& pass) const override {
    const BlockTensors t(pass.storage, config_);
    build(pass, t, pass.storage.level);
    const Tensor& middle_gradient = pass.input_gradient;  // until the last line adds the attention branch to it

    Tensor branch = through_dropout(pass, pass.output_gradient, t.spare, mlp_dropout(pass));
    contract_.backward_to_input(pass, t.expanded_gradient, branch);
    pass.kernels.activate_backward(t.expanded_gradient, t.expanded, config_.activation,
                                   pass.storage.rebuilds(Recompute::activation) ? t.activated : Tensor{});
    contract_.backward_to_weights(pass, branch, t.activated);
    expand_.backward(pass, t.narrow_gradient, t.expanded_gradient, t.normed2);
    norm2_.backward(pass, middle_gradient, t.narrow_gradient, t.middle, t.statistics2, pass.output_gradient);

    branch = through_dropout(pass, middle_gradient, t.spare, projection_dropout(pass));
    project_.backward(pass, t.narrow_gradient, branch, t.mixed);
    pass.kernels.attend_backward(t.qkv_gradient, t.narrow_gradient, t.mixed, t.log_sums, t.qkv, attention(pass));
    to_qkv_.backward(pass, t.narrow_gradient, t.qkv_gradient, t.normed1);
    norm1_.backward(pass, pass.input_gradient, t.narrow_gradient, pass.input, t.statistics1, middle_gradient);
  }

 private:
  // Computes the tensors that `level` does not keep, up to the activation. Forward and recompute share these lines,
  // and so their bits.
  void build(Pass& pass, const BlockTensors& t, Recompute level) const {
    if (level >= Recompute::norms) norm1_.forward(pass, t.normed1, t.statistics1, pass.input);
    if (level >= Recompute::products) to_qkv_.forward(pass, t.qkv, t.normed1);
    if (level >= Recompute::block) {
      attend(pass, t.mixed, t.log_sums, t.qkv, attention(pass));
      project_.forward(pass, t.middle, t.mixed, pass.input, projection_dropout(pass));
    }
    if (level >= Recompute::norms) norm2_.forward(pass, t.normed2, t.statistics2, t.middle);
    if (level >= Recompute::products) expand_.forward(pass, t.expanded, t.normed2);
  }

  Attention attention(const Pass& pass) const {
    const int64_t head_size = config_.width / config_.heads;
    const double divisor =
        (config_.scale_by_head_size ? std::sqrt(head_size) : 1) * (config_.scale_by_depth ? index_ + 1 : 1);
    return {pass.batch.row_offsets, config_.heads, static_cast<float>(1 / divisor),
            pass.dropout(config_.attention_dropout, 3 * index_ + 1)};
  }
  Dropout projection_dropout(const Pass& pass) const { return pass.dropout(config_.residual_dropout, 3 * index_ + 2); }
  Dropout mlp_dropout(const Pass& pass) const { return pass.dropout(config_.residual_dropout, 3 * index_ + 3); }

  Gpt2Config config_;
  uint32_t index_;
  LayerNorm norm1_{0, config_.norm_epsilon};
  Linear to_qkv_{2};
  Linear project_{4};
  LayerNorm norm2_{6, config_.norm_epsilon};
  Linear expand_{8};
  Linear contract_{10};
};

// GPT-2 stores its weights [in, out].
void add_linear(UnitBuilder& block, const std::string& name, int64_t in, int64_t out, float deviation) {
  block.add({.name = name + ".weight", .shape = {in, out}, .deviation = deviation});
  block.add({.name = name + ".bias", .shape = {out}});
}

}  // namespace

Model make_gpt2(const Gpt2Config& config) {
  const int64_t width = config.width;
  const float deviation = config.initial_deviation;
  Model model{.inputs = {{"input_ids"}, {"targets"}}, .head_size = width / config.heads, .heads = config.heads};
  const auto add_table = [&](const char* name, int64_t rows) {
    return model.add_parameter({.name = name, .shape = {rows, width}, .deviation = deviation});
  };

  const int tokens = add_table("transformer.wte.weight", config.vocabulary);
  const int positions = add_table("transformer.wpe.weight", config.context);
  const Unit::Traits embedding{
      .name = "embedding", .parameters = {tokens, positions}, .output_width = width, .backward_reads_weights = false};
  model.units.push_back(std::make_unique<Embedding>(embedding, config));

  // The layers that write to the residual stream start smaller, so that its variance does not grow with depth.
  const float residual_deviation = deviation / std::sqrt(2 * static_cast<float>(config.blocks));
  for (uint32_t index = 0; index < config.blocks; ++index) {
    UnitBuilder block{model,
                      {.name = "block " + std::to_string(index),
                       .output_width = width,
                       .is_block = true,
                       .overwrites_gradients = true},
                      "transformer.h." + std::to_string(index) + "."};
    block.norm("ln_1", width, config.norm_epsilon);
    add_linear(block, "attn.c_attn", width, 3 * width, deviation);
    add_linear(block, "attn.c_proj", width, width, residual_deviation);
    block.norm("ln_2", width, config.norm_epsilon);
    add_linear(block, "mlp.c_fc", width, config.inner_width, deviation);
    add_linear(block, "mlp.c_proj", config.inner_width, width, residual_deviation);
    model.units.push_back(std::make_unique<Block>(block.unit, config, index));
  }

  UnitBuilder head{model, {.name = "head"}};
  const LayerNorm norm = head.norm("transformer.ln_f", width, config.norm_epsilon);
  head.unit.parameters.push_back(config.tied_head ? tokens : add_table("lm_head.weight", config.vocabulary));
  model.units.push_back(make_language_head(head.unit, norm, width, config.vocabulary));
  return model;
}

}  // namespace shardwise
