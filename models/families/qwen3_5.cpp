// Qwen3.5 for text. Most blocks have Gated DeltaNet, and the others attention with an output gate. In its mixtures of
// experts, every token also goes through a shared expert.
#include <fmt/format.h>

#include "models/families/decoder.h"
#include "models/hf/rope_config.h"

namespace shardwise {
namespace {

struct HybridConfig : DecoderConfig {
  NormOptions norm() const { return {norm_epsilon, /*rms=*/true, /*offset=*/1}; }

  std::vector<bool> is_linear{};  // by block
  DeltaShape delta{};
  int64_t taps = 0;
};

std::vector<bool> read_linear_blocks(ConfigFile& file, size_t blocks) {
  constexpr const char* key = "layer_types";
  constexpr const char* interval_key = "full_attention_interval";
  const auto interval = file.find<size_t>(interval_key, rules::whole(1, 1 << 30)).value_or(4);
  if (file.overridden(interval_key) && file.given(key))
    file.reject(interval_key, "layer_types is given too, and decides. Set that instead.");
  Json usual = Json::array();
  for (size_t block = 1; block <= blocks; ++block)
    usual.push_back(block % interval == 0 ? "full_attention" : "linear_attention");
  const ValueRule rule =
      rules::list_of(rules::choice({"linear_attention", "full_attention"}), blocks, blocks,
                     fmt::format("it must name linear_attention or full_attention for each of the {} blocks.", blocks));
  std::vector<bool> is_linear;
  for (const Json& type : file.get(key, rule, usual)) is_linear.push_back(type == "linear_attention");
  return is_linear;
}

HybridConfig read_hybrid_config(ConfigFile& file, const DecoderFamily& family) {
  HybridConfig c{read_decoder_config(file, family)};
  c.rotation = read_rotation(file, c.head_size, c.context,
                             {.share = "partial_rotary_factor", .usual_share = 0.25, .has_mrope = true});
  c.qkv_bias = file.flag("attention_bias", false);
  c.is_linear = read_linear_blocks(file, c.windows.size());
  c.delta = {.key_heads = file.integer("linear_num_key_heads", 16, 1, 1 << 14),
             .value_heads = file.integer("linear_num_value_heads", 32, 1, 1 << 14),
             .key_size = file.integer("linear_key_head_dim", 128, 1, DeltaShape::largest_head),
             .value_size = file.integer("linear_value_head_dim", 128, 1, DeltaShape::largest_head)};
  file.check_divides("linear_num_key_heads", "linear_num_value_heads");
  c.taps = file.integer("linear_conv_kernel_dim", 4, 1, DeltaNetKernels::most_taps);
  return c;
}

// These two return the residual stream after the first half of a block.
Value gated_delta_net(UnitGraph& g, const HybridConfig& c) {
  const DeltaShape& shape = c.delta;
  const LinearOptions plain{.bias = false};
  const Value h = g.norm(g.input(), "input_layernorm", c.norm());
  Value qkv = g.linear(h, {{"linear_attn.in_proj_qkv", 2 * shape.key_width() + shape.value_width()}}, plain);
  qkv = g.activation(g.convolution(qkv, "linear_attn.conv1d", c.taps), c.activation);
  const Value gates =
      g.linear(h, {{"linear_attn.in_proj_b", shape.value_heads}, {"linear_attn.in_proj_a", shape.value_heads}}, plain);
  const Value mixed = g.delta_rule(qkv, gates, "linear_attn", shape);
  const Value z = g.linear(h, {{"linear_attn.in_proj_z", shape.value_width()}}, plain);
  const Value gated = g.gated_norm(mixed, z, "linear_attn.norm", shape.value_heads, c.norm_epsilon);
  return g.linear(gated, {{"linear_attn.out_proj", c.width}}, {.bias = false, .add = g.input()});
}

Value gated_attention(UnitGraph& g, const HybridConfig& c, uint32_t index) {
  const int64_t keys = c.key_heads * c.head_size;
  const Value h = g.norm(g.input(), "input_layernorm", c.norm());
  const Value queries = g.linear(h, {{"self_attn.q_proj", 2 * c.heads * c.head_size}}, {.bias = c.qkv_bias});
  const Value kv = g.linear(h, {{"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}}, {.bias = c.qkv_bias});
  Value qkv = g.join_queries(queries, kv, c.heads);
  qkv = g.rope(g.qk_norm(qkv, c.heads, c.key_heads, {"self_attn.q_norm", "self_attn.k_norm", c.norm()}), c.rope());
  const Value gated = g.output_gate(g.attention(qkv, c.attention(index)), queries, c.heads);
  return g.linear(gated, {{"self_attn.o_proj", c.width}}, {.bias = c.qkv_bias, .add = g.input()});
}

// mlp(g, x, residual, block) ends a block.
template <class Mlp>
ModelDescription describe_hybrid(ConfigFile& file, const DecoderFamily& family, const HybridConfig& c, const Mlp& mlp) {
  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    const Value residual = c.is_linear[index] ? gated_delta_net(g, c) : gated_attention(g, c, index);
    g.finish(mlp(g, g.norm(residual, "post_attention_layernorm", c.norm()), residual, index));
  };
  ModelDescription description = describe_decoder(file, family, c, make_decoder(c, c.norm(), write_block));
  // transformers saves the text model of a folder that also reads images under that folder's names.
  description.other_prefixes = {"model.language_model."};
  description.carries_other_tensors = true;
  return description;
}

constexpr DecoderFamily dense_qwen3_5{.name = "Qwen3.5",
                                      .architecture = "Qwen3_5ForCausalLM",
                                      .vocabulary = 248320,
                                      .inner_width = 12288,
                                      .heads = 16,
                                      .key_heads = 4,
                                      .head_size = 256,
                                      .context = 32768,
                                      .even_heads = EvenHeads::never};

}  // namespace

ModelDescription describe_qwen3_5(ConfigFile& file) {
  const HybridConfig c = read_hybrid_config(file, dense_qwen3_5);
  return describe_hybrid(file, dense_qwen3_5, c, [&](UnitGraph& g, Value x, Value residual, uint32_t /*index*/) {
    return c.mlp(g, x, residual);
  });
}

ModelDescription describe_qwen3_5_moe(ConfigFile& file) {
  DecoderFamily family = dense_qwen3_5;
  family.name = "Qwen3.5 MoE";
  family.architecture = "Qwen3_5MoeForCausalLM";
  family.width = 2048;
  family.inner_width = 0;
  family.blocks = 40;
  family.key_heads = 2;
  const HybridConfig c = read_hybrid_config(file, family);
  ExpertOptions experts = read_expert_options(
      file, c, {.experts = 256, .inner_width = 512, .normalizes = true, .layers = std::ssize(c.windows)});
  const int64_t shared = file.integer("shared_expert_intermediate_size", 512, 1, 1 << 20);

  const auto mlp = [&](UnitGraph& g, Value x, Value residual, uint32_t index) {
    const LinearOptions plain{.bias = false};
    experts.layer = index;
    experts.add = residual;
    const Value routed = g.experts(x, "mlp", experts);
    const Value weight = g.activation(g.linear(x, {{"mlp.shared_expert_gate", 1}}, plain), Activation::sigmoid);
    Value h = g.linear(x, {{"mlp.shared_expert.gate_proj", shared}, {"mlp.shared_expert.up_proj", shared}}, plain);
    h = g.scale_rows(g.gate(h, c.activation), weight);
    return g.linear(h, {{"mlp.shared_expert.down_proj", c.width}}, {.bias = false, .add = routed});
  };
  return with_experts(describe_hybrid(file, family, c, mlp), experts);
}

}  // namespace shardwise
