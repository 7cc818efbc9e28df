#include "models/description.h"

#include <fmt/core.h>

#include "models/gpt2_config.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

// transformers' default, 50256, is also found in the files of models with far smaller vocabularies. For those, the
// last id ends a text if it is no byte's, and else nothing does. A folder's own keys are saved as they came.
std::optional<int32_t> read_end_token(ConfigFile& file, int64_t vocabulary) {
  constexpr const char* key = "eos_token_id";
  Json stated = file.values().value(key, Json(50256));
  if (stated.is_array() && !stated.empty()) stated = Json(stated.front());
  if (stated.is_null()) return std::nullopt;
  const int64_t id = as_integer(stated).value_or(-1);
  if (id < 0 || (id >= vocabulary && file.overridden(key))) {
    file.reject(key, fmt::format("it must be a whole number from 0 to {}.", vocabulary - 1));
  }
  std::optional<int32_t> token;
  if (id < vocabulary || vocabulary > 256) token = static_cast<int32_t>(std::min(id, vocabulary - 1));
  for (const char* special : {"bos_token_id", key}) {
    if (file.fresh() && !file.overridden(special)) file.set(special, token ? Json(*token) : Json());
  }
  return token;
}

}  // namespace

ModelDescription describe_model(const std::optional<Path>& folder, ModelOverrides overrides) {
  ConfigFile file(folder, std::move(overrides));
  file.choice("model_type", "gpt2", {"gpt2"});
  const Gpt2Config config = read_gpt2_config(file);
  const std::optional<int32_t> end_token = read_end_token(file, config.vocabulary);
  file.allow({"architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id", "torch_dtype",
              "transformers_version", "use_cache"});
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
