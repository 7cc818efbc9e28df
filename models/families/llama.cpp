#include "models/families/llama.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "models/layers.h"

namespace shardwise {
namespace {

using SharedConfig = std::shared_ptr<const LlamaConfig>;

class Embedding final : public Unit {
 public:
  Embedding(Traits traits, int32_t padding_id) : Unit(std::move(traits)), padding_id_(padding_id) {}

  void lay_out(Storage& /*storage*/) const override {}
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }

  void forward(Pass& pass) const override {
    pass.kernels.embed(pass.output, pass.weights[0], pass.batch.inputs["input_ids"], /*accumulate=*/false);
  }
  void backward(Pass& pass) const override {
    pass.kernels.embed_backward(pass.gradients[0], pass.batch.inputs["input_ids"], pass.output_gradient, padding_id_);
  }

 private:
  int32_t padding_id_;
};

int64_t qkv_width(const LlamaConfig& config) { return (config.heads + 2 * config.key_heads) * config.head_size; }

// The queries or the keys, with a row for each head, as their norms take them.
struct HeadRows {
  Tensor in, statistics;
  int64_t first_column = 0;

  Tensor by_token(const Tensor& rows, int64_t tokens) const { return rows.reshaped(tokens, in.elements() / tokens); }
  Tensor within(const Tensor& qkv) const { return qkv.column_range(first_column, in.elements() / qkv.rows); }
};

// A block's tensors, [tokens, ...], each kept or rebuilt as its recompute level says.
struct BlockTensors {
  BlockTensors(Storage& storage, const LlamaConfig& config) {
    const int64_t tokens = storage.tokens;
    const int64_t mixed_width = config.heads * config.head_size;
    const auto take = [&](Recompute from, int64_t columns) {
      return storage.home(from).take(storage.type, tokens, columns);
    };
    const auto scratch = [&](int64_t columns) { return storage.scratch.take(storage.type, tokens, columns); };
    for (Tensor* pair : {&statistics1, &statistics2})
      *pair = storage.home(Recompute::norms).take(DType::fp32, tokens, 2);
    for (Tensor* normed : {&normed1, &normed2}) *normed = take(Recompute::norms, config.width);
    qkv = take(Recompute::products, qkv_width(config));  // after rope
    log_sums = storage.home(Recompute::block).take(DType::fp32, tokens, config.heads);
    mixed = take(Recompute::block, mixed_width);
    middle = take(Recompute::block, config.width);
    expanded = take(Recompute::products, 2 * config.inner_width);
    activated = take(Recompute::activation, config.inner_width);
    if (config.head_norms) {
      const auto rows_of = [&](int64_t heads, int64_t first_column) {
        Carver& home = storage.home(Recompute::products);
        return HeadRows{home.take(storage.type, tokens * heads, config.head_size),
                        home.take(DType::fp32, tokens * heads, 2), first_column};
      };
      head_rows = {rows_of(config.heads, 0), rows_of(config.key_heads, mixed_width)};
      spare_heads = scratch(mixed_width).reshaped(tokens * config.heads, config.head_size);
    }
    if (storage.phase != Phase::backward) return;

    const Tensor narrow = scratch(std::max({config.width, mixed_width, config.inner_width}));
    narrow_gradient = narrow.reshaped(tokens, config.width);
    mixed_gradient = narrow.reshaped(tokens, mixed_width);
    activated_gradient = narrow.reshaped(tokens, config.inner_width);
    const Tensor wide = scratch(std::max(qkv.columns, expanded.columns));
    qkv_gradient = wide.reshaped(tokens, qkv.columns);
    expanded_gradient = wide.reshaped(tokens, expanded.columns);
  }

  Tensor statistics1, normed1, qkv, log_sums, mixed, middle, statistics2, normed2, expanded, activated;
  std::array<HeadRows, 2> head_rows;
  Tensor spare_heads, narrow_gradient, mixed_gradient, activated_gradient, qkv_gradient, expanded_gradient;
};

struct BlockLayers {
  LayerNorm norm1;
  Linear to_qkv;
  std::array<LayerNorm, 2> head_norms;
  Linear project;
  LayerNorm norm2;
  Linear expand;  // the gate, then what it lets through
  Linear contract;
};

// middle = input + project(attend(rope(norm(input)))), and output = middle + contract(gate(expand(norm(middle)))).
class Block final : public Unit {
 public:
  Block(Traits traits, SharedConfig config, const BlockLayers& layers, uint32_t index)
      : Unit(std::move(traits)), config_(std::move(config)), layers_(layers), index_(index) {}

  void lay_out(Storage& storage) const override { const BlockTensors tensors(storage, *config_); }

  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    const LlamaConfig& c = *config_;
    const int64_t window = std::min(c.windows[index_] > 0 ? c.windows[index_] : row_length, row_length);
    const int64_t twice_the_keys = window * (2 * row_length - window) / row_length;  // on average
    return block_flops(phase, level,
                       {.first_products = 2.0 * static_cast<double>(c.width * (qkv_width(c) + 2 * c.inner_width)),
                        .attention = 2.0 * static_cast<double>(c.heads * c.head_size * (twice_the_keys + c.width)),
                        .last_product = 2.0 * static_cast<double>(c.width * c.inner_width)});
  }

  void forward(Pass& pass) const override {
    const BlockTensors t(pass.storage, *config_);
    build(pass, t, Recompute::block);
    pass.kernels.gate(t.activated, t.expanded, config_->activation);
    layers_.contract.forward(pass, pass.output, t.activated, t.middle);
  }

  void backward(Pass& pass) const override {
    const BlockTensors t(pass.storage, *config_);
    build(pass, t, pass.storage.level);
    const Tensor& middle_gradient = pass.input_gradient;  // until the last line adds the attention branch to it

    layers_.contract.backward_to_input(pass, t.activated_gradient, pass.output_gradient);
    pass.kernels.gate_backward(t.expanded_gradient, t.activated_gradient, t.expanded, config_->activation,
                               pass.storage.rebuilds(Recompute::activation) ? t.activated : Tensor{});
    layers_.contract.backward_to_weights(pass, pass.output_gradient, t.activated);
    layers_.expand.backward(pass, t.narrow_gradient, t.expanded_gradient, t.normed2);
    layers_.norm2.backward(pass, middle_gradient, t.narrow_gradient, t.middle, t.statistics2, pass.output_gradient);

    layers_.project.backward(pass, t.mixed_gradient, middle_gradient, t.mixed);
    pass.kernels.attend_backward(t.qkv_gradient, t.mixed_gradient, t.mixed, t.log_sums, t.qkv, attention(pass));
    position_backward(pass, t);
    layers_.to_qkv.backward(pass, t.narrow_gradient, t.qkv_gradient, t.normed1);
    layers_.norm1.backward(pass, pass.input_gradient, t.narrow_gradient, pass.input, t.statistics1, middle_gradient);
  }

 private:
  // Computes the tensors that `level` does not keep, up to the activation. Forward and recompute share these lines,
  // and so their bits.
  void build(Pass& pass, const BlockTensors& t, Recompute level) const {
    if (level >= Recompute::norms) layers_.norm1.forward(pass, t.normed1, t.statistics1, pass.input);
    if (level >= Recompute::products) {
      layers_.to_qkv.forward(pass, t.qkv, t.normed1);
      position(pass, t);
    }
    if (level >= Recompute::block) {
      attend(pass, t.mixed, t.log_sums, t.qkv, attention(pass));
      layers_.project.forward(pass, t.middle, t.mixed, pass.input);
    }
    if (level >= Recompute::norms) layers_.norm2.forward(pass, t.normed2, t.statistics2, t.middle);
    if (level >= Recompute::products) layers_.expand.forward(pass, t.expanded, t.normed2);
  }

  // Rope on the queries and keys, after their norms if they have any.
  void position(Pass& pass, const BlockTensors& t) const {
    if (!config_->head_norms) return pass.kernels.rotate(without_v(t.qkv), without_v(t.qkv), rope(pass), false);
    for (size_t which = 0; which < t.head_rows.size(); ++which) {
      const HeadRows& heads = t.head_rows[which];
      const Tensor normed = t.spare_heads.row_range(0, heads.in.rows);
      pass.kernels.convert(heads.by_token(heads.in, t.qkv.rows), heads.within(t.qkv));
      layers_.head_norms[which].forward(pass, normed, heads.statistics, heads.in);
      pass.kernels.rotate(heads.within(t.qkv), heads.by_token(normed, t.qkv.rows), rope(pass), false);
    }
  }

  void position_backward(Pass& pass, const BlockTensors& t) const {
    const Tensor& all = t.qkv_gradient;
    if (!config_->head_norms) return pass.kernels.rotate(without_v(all), without_v(all), rope(pass), true);
    for (size_t which = 0; which < t.head_rows.size(); ++which) {
      const HeadRows& heads = t.head_rows[which];
      const Tensor gradient = t.spare_heads.row_range(0, heads.in.rows);
      pass.kernels.rotate(heads.by_token(gradient, all.rows), heads.within(all), rope(pass), true);
      layers_.head_norms[which].backward(pass, gradient, gradient, heads.in, heads.statistics, {});
      pass.kernels.convert(heads.within(all), heads.by_token(gradient, all.rows));
    }
  }

  Tensor without_v(const Tensor& qkv) const {
    return qkv.column_range(0, (config_->heads + config_->key_heads) * config_->head_size);
  }
  Rope rope(const Pass& pass) const { return {pass.batch.positions, config_->frequencies}; }
  Attention attention(const Pass& pass) const {
    return {pass.batch.row_offsets,
            config_->heads,
            static_cast<float>(1 / std::sqrt(config_->head_size)),
            pass.dropout(config_->attention_dropout, index_),
            config_->heads / config_->key_heads,
            config_->windows[index_]};
  }

  SharedConfig config_;
  BlockLayers layers_;
  uint32_t index_;
};

}  // namespace

Model make_llama(const LlamaConfig& config) {
  const auto shared = std::make_shared<const LlamaConfig>(config);
  const int64_t width = config.width;
  const int64_t queries = config.heads * config.head_size;
  const int64_t keys = config.key_heads * config.head_size;
  Model model{.inputs = {{"input_ids"}, {"targets"}},
              .head_size = config.head_size,
              .heads = config.heads,
              .head_group = config.heads / config.key_heads};
  const auto add_table = [&](const char* name, int64_t zero_row) {
    return model.add_parameter({.name = name,
                                .shape = {config.vocabulary, width},
                                .deviation = config.initial_deviation,
                                .zero_row = zero_row});
  };

  const int tokens = add_table("model.embed_tokens.weight", config.padding_id);
  model.units.push_back(std::make_unique<Embedding>(
      Unit::Traits{.name = "embedding", .parameters = {tokens}, .output_width = width, .backward_reads_weights = false},
      config.padding_id));

  for (uint32_t index = 0; index < config.windows.size(); ++index) {
    UnitBuilder block{model,
                      {.name = "block " + std::to_string(index),
                       .output_width = width,
                       .is_block = true,
                       .overwrites_gradients = true},
                      "model.layers." + std::to_string(index) + ".",
                      config.initial_deviation};
    const auto norm = [&](const char* name, int64_t size) {
      return block.norm(name, size, config.norm_epsilon, /*rms=*/true);
    };
    BlockLayers layers;
    layers.norm1 = norm("input_layernorm", width);
    layers.to_qkv =
        block.linear({{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}}, width,
                     config.qkv_bias);
    if (config.head_norms) {
      layers.head_norms = {norm("self_attn.q_norm", config.head_size), norm("self_attn.k_norm", config.head_size)};
    }
    layers.project = block.linear({{"self_attn.o_proj", width}}, queries, config.projection_bias);
    layers.norm2 = norm("post_attention_layernorm", width);
    layers.expand = block.linear({{"mlp.gate_proj", config.inner_width}, {"mlp.up_proj", config.inner_width}}, width,
                                 config.mlp_bias);
    layers.contract = block.linear({{"mlp.down_proj", width}}, config.inner_width, config.mlp_bias);
    model.units.push_back(std::make_unique<Block>(block.unit, shared, layers, index));
  }

  UnitBuilder head{model, {.name = "head"}, "model."};
  const LayerNorm norm = head.norm("norm", width, config.norm_epsilon, /*rms=*/true);
  head.unit.parameters.push_back(config.tied_head ? tokens : add_table("lm_head.weight", -1));
  model.units.push_back(make_language_head(head.unit, norm, width, config.vocabulary));
  return model;
}

}  // namespace shardwise
