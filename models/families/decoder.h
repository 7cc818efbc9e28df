// What the language models with RoPE have in common: most keys of their config.json, their embedding and their head.
// A family adds its own keys and its block.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "models/description.h"
#include "models/unit_graph.h"

namespace shardwise {

struct DecoderConfig {
  // The parts of a block that follow from these settings.
  NormOptions rms() const { return {norm_epsilon, /*rms=*/true}; }
  std::vector<Parameter::Part> qkv_projections() const;
  std::vector<Parameter::Part> gate_and_up_projections() const;
  // Returns `added` + the MLP of x.
  Value mlp(UnitGraph& g, Value x, Value added) const;
  RopeOptions rope() const { return {heads, key_heads, rotation}; }
  AttentionOptions attention(uint32_t block) const;
  // Each block has two of these sites, which follow those of attention.
  DropoutSite residual_dropout_at(uint32_t block, uint32_t which) const {
    return {residual_dropout, static_cast<uint32_t>(windows.size()) + 2 * block + which};
  }

  int64_t vocabulary = 0;
  int64_t context = 0;
  int64_t width = 0;
  int64_t inner_width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  std::vector<int64_t> windows{};  // of sliding-window attention, for each block; 0 is none
  Rotation rotation{};
  Activation activation = Activation::silu;
  float norm_epsilon = 1e-6F;
  bool qkv_bias = false;
  bool projection_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // QK-norm: an RMSNorm on each query and key head, before RoPE
  bool tied_head = false;
  int32_t padding_id = -1;  // its embedding gets no gradient from the look-up
  float attention_dropout = 0;
  float initial_deviation = 0.02F;
  float residual_dropout = 0;
  float embedding_scale = 1;
  std::optional<double> attention_scale{};  // in place of 1 / sqrt(head_size)
  float residual_scale = 1;                 // of what attention and the MLP add to the residual stream
  LogitOptions logits{};
  std::vector<bool> without_rope{};  // by block, if any is
  std::string prefix = "model.";     // of all tensors but the head's table
};

// Whether hidden_size must be a multiple of the number of heads.
enum class EvenHeads : uint8_t { always, without_head_dim, never };

// A family's names, and transformers' defaults for it.
struct DecoderFamily {
  const char* name = nullptr;
  const char* architecture = nullptr;
  int64_t vocabulary = 32000;
  int64_t width = 4096;
  int64_t inner_width = 11008;  // 0: it has no such key
  int64_t blocks = 32;
  int64_t heads = 32;
  int64_t key_heads = 0;  // 0: as many as query heads
  int64_t head_size = 0;  // 0: hidden_size over the heads
  int64_t context = 2048;
  EvenHeads even_heads = EvenHeads::without_head_dim;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  const char* norm_epsilon_key = "rms_norm_eps";
  double norm_epsilon = 1e-6;
  bool tied_head = false;
  std::optional<int> end_token{};
  std::optional<int> padding_id{};
};

// Reads the keys that all of them have, but for those of RoPE. No block has a window yet.
DecoderConfig read_decoder_config(ConfigFile& file, const DecoderFamily& family);

// sliding_window, or 0 if that is null.
int64_t read_sliding_window(ConfigFile& file, int64_t fallback);
// Lets layer_types, if it is given, say anew which blocks have that `window`.
void read_layer_types(ConfigFile& file, int64_t window, std::vector<int64_t>& windows);

// The keys of Qwen's routers and experts. The options' `experts` and `inner_width` are the defaults.
ExpertOptions read_expert_options(ConfigFile& file, const DecoderConfig& config, ExpertOptions options);
// Adds the number of experts to a description's summary.
ModelDescription with_experts(ModelDescription description, const ExpertOptions& options);

// Writes a block, from its input to finish().
using BlockWriter = std::function<void(UnitGraph& g, uint32_t index)>;

// An embedding, the blocks and a head, under Llama's names. Its inputs are "input_ids" and "targets", both int32.
Model make_decoder(const DecoderConfig& config, const NormOptions& final_norm, const BlockWriter& write_block);

ModelDescription describe_decoder(ConfigFile& file, const DecoderFamily& family, const DecoderConfig& config,
                                  const Model& model);

// One for each family's file.
ModelDescription describe_gemma3(ConfigFile& file);
ModelDescription describe_gpt_neox(ConfigFile& file);
ModelDescription describe_granite(ConfigFile& file);
ModelDescription describe_olmo2(ConfigFile& file);
ModelDescription describe_phi3(ConfigFile& file);
ModelDescription describe_qwen3_5(ConfigFile& file);
ModelDescription describe_qwen3_5_moe(ConfigFile& file);
ModelDescription describe_qwen3_moe(ConfigFile& file);
ModelDescription describe_smollm3(ConfigFile& file);

}  // namespace shardwise
