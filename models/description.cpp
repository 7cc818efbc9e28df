#include "models/description.h"

#include <fmt/core.h>

#include "models/gpt2_config.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

// transformers' default, 50256, is also found in the files of models with far smaller vocabularies. Those get
// their last id where that is no byte's, and else none.
std::optional<int32_t> read_end_token(ConfigFile& file, int64_t vocabulary) {
  constexpr int64_t usual = 50256;
  const bool chosen = file.overridden("eos_token_id") && file.given("eos_token_id");
  const int64_t stated = file.integer("eos_token_id", usual, 0, chosen ? vocabulary - 1 : INT32_MAX);
  std::optional<int32_t> token;
  if (stated < vocabulary || vocabulary > 256) token = static_cast<int32_t>(std::min(stated, vocabulary - 1));
  const Json stored = token ? Json(*token) : Json();
  file.set("eos_token_id", stored);
  if (file.integer("bos_token_id", usual, 0, INT32_MAX) >= vocabulary) file.set("bos_token_id", stored);
  return token;
}

}  // namespace

ModelDescription describe_model(const std::optional<Path>& folder, ModelOverrides overrides) {
  ConfigFile file(folder, std::move(overrides));
  file.choice("model_type", "gpt2", {"gpt2"});
  const Gpt2Config config = read_gpt2_config(file);
  const std::optional<int32_t> end_token = read_end_token(file, config.vocabulary);
  file.allow({"architectures", "dtype", "pad_token_id", "torch_dtype", "transformers_version", "use_cache"});
  file.check_overrides();

  Model model = make_gpt2(config);
  const std::string summary =
      fmt::format("GPT-2 with {} parameters: {}, width {}, {}, vocabulary {}", format_count(model.parameter_count()),
                  counted(config.blocks, "block"), config.width, counted(config.heads, "head"), config.vocabulary);
  return {.model = std::move(model),
          .config = file.values(),
          .folder = folder,
          .summary = summary,
          .vocabulary = config.vocabulary,
          .context = config.context,
          .end_token = end_token,
          .optional_prefix = "transformer.",
          .ignored_suffixes = {".attn.bias", ".attn.masked_bias"},
          .tied_head = config.tied_head ? std::optional(0) : std::nullopt};
}

}  // namespace shardwise
