// Qwen3's mixtures of experts, such as Qwen3-30B-A3B: Qwen3's attention, and experts in place of most or all MLPs.
#include <algorithm>

#include "models/families/llama.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_qwen3_moe(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "Qwen3 MoE",
                                 .architecture = "Qwen3MoeForCausalLM",
                                 .vocabulary = 151936,
                                 .width = 2048,
                                 .inner_width = 6144,
                                 .blocks = 24,
                                 .key_heads = 4,
                                 .context = 32768};
  DecoderConfig c = read_decoder_config(file, family);
  file.allow({"sliding_window"});
  if (file.flag("use_sliding_window", false)) std::ranges::fill(c.windows, read_sliding_window(file, 4096));
  c.rotation = read_rotation(file, c.head_size, c.context);
  c.qkv_bias = c.projection_bias = file.flag("attention_bias", false);
  c.head_norms = true;

  ExpertOptions experts = read_expert_options(file, c, {.experts = 128, .inner_width = 768});
  experts.normalizes = file.flag("norm_topk_prob", false);
  const int64_t step = file.integer("decoder_sparse_step", 1, 1, 1 << 30);
  const ValueRule numbers =
      rules::list_of(rules::whole(0, 1 << 30), 0, SIZE_MAX, "it must be a list of blocks' numbers.");
  const std::vector<int64_t> dense = file.get("mlp_only_layers", numbers, Json::array());
  std::vector<bool> is_sparse(c.windows.size());
  for (int64_t block = step - 1; block < std::ssize(is_sparse); block += step)
    is_sparse[block] = std::ranges::count(dense, block) == 0;
  experts.layers = std::count(is_sparse.begin(), is_sparse.end(), true);

  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    experts.add = llama_attention(g, c, index);
    experts.layer = std::count(is_sparse.begin(), is_sparse.begin() + index, true);
    const Value h = g.norm(experts.add, "post_attention_layernorm", c.rms());
    g.finish(is_sparse[index] ? g.experts(h, "mlp", experts) : c.mlp(g, h, experts.add));
  };
  return with_experts(describe_decoder(file, family, c, make_decoder(c, c.rms(), write_block)), experts);
}

}  // namespace shardwise
