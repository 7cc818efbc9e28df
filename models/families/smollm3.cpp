// SmolLM3: Llama in which some blocks have no position embedding (NoPE).
#include <fmt/format.h>

#include "models/families/llama.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_smollm3(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "SmolLM3",
                                 .architecture = "SmolLM3ForCausalLM",
                                 .vocabulary = 128256,
                                 .width = 2048,
                                 .blocks = 36,
                                 .heads = 16,
                                 .key_heads = 4,
                                 .context = 32768,
                                 .tied_head = true,
                                 .end_token = 128001,
                                 .padding_id = 128004};
  DecoderConfig c = read_decoder_config(file, family);
  c.rotation = read_rotation(file, c.head_size, c.context, {.usual_theta = 2e6});
  c.qkv_bias = c.projection_bias = file.flag("attention_bias", false);
  c.mlp_bias = file.flag("mlp_bias", false);

  // In spite of the key's name, a 1 in it means that the block has RoPE.
  const size_t blocks = c.windows.size();
  const auto has_rope = file.find<std::vector<int>>(
      "no_rope_layers", rules::list_of(rules::whole(0, 1), blocks, SIZE_MAX,
                                       fmt::format("it must have a 0 or a 1 for each of the {} blocks.", blocks)));
  const auto interval = static_cast<size_t>(file.integer("no_rope_layer_interval", 4, 1, 1 << 30));
  const int64_t window = read_sliding_window(file, 0);
  const bool slides = file.flag("use_sliding_window", false);
  for (size_t block = 0; block < blocks; ++block) {
    c.without_rope.push_back(has_rope ? (*has_rope)[block] == 0 : (block + 1) % interval == 0);
    if (slides && c.without_rope.back()) c.windows[block] = window;
  }
  read_layer_types(file, window, c.windows);
  return describe_decoder(file, family, c, make_llama(c));
}

}  // namespace shardwise
