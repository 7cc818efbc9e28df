#include "models/description.h"

#include <fmt/format.h>

#include "models/families/bert_config.h"
#include "models/families/gpt2_config.h"
#include "models/families/llama_config.h"
#include "runtime/check/model_check.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// transformers' default, 50256, is also found in the files of models with far smaller vocabularies. For those, the
// last id ends a text if it is no byte's, and else nothing does. A folder's own keys are saved as they came.
std::optional<int32_t> read_end_token(ConfigFile& file, int64_t vocabulary, const Json& fallback) {
  constexpr const char* key = "eos_token_id";
  Json stated = file.values().value(key, fallback);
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

std::string summary_of(const std::string& family, const Model& model, int64_t width, int64_t vocabulary) {
  return fmt::format(
      "{} with {} parameters: {}, width {}, {}{}, vocabulary {}", family, format_count(model.parameter_count()),
      counted(model.block_count(), "block"), width, counted(model.heads, "head"),
      model.head_group > 1 ? fmt::format(" on {}", counted(model.heads / model.head_group, "key head")) : "",
      vocabulary);
}

ModelDescription describe_gpt2(ConfigFile& file) {
  const Gpt2Config config = read_gpt2_config(file);
  ModelDescription description{.model = make_gpt2(config),
                               .vocabulary = config.vocabulary,
                               .context = config.context,
                               .end_token = read_end_token(file, config.vocabulary, 50256),
                               .optional_prefix = "transformer.",
                               .ignored_suffixes = {".attn.bias", ".attn.masked_bias"},
                               .tied_head = config.tied_head ? std::optional(0) : std::nullopt};
  description.summary = summary_of("GPT-2", description.model, config.width, config.vocabulary);
  return description;
}

ModelDescription describe_llama(ConfigFile& file, const std::string& type) {
  const auto [config, family, context] = read_llama_config(file, type);
  // A fresh model's default is beyond any vocabulary, since transformers' 2 would be a byte's id.
  const Json end_token = file.fresh() ? Json(1 << 24) : (type.starts_with("qwen") ? Json() : Json(2));
  ModelDescription description{.model = make_llama(config),
                               .vocabulary = config.vocabulary,
                               .context = context,
                               .end_token = read_end_token(file, config.vocabulary, end_token),
                               .optional_prefix = "model.",
                               .ignored_suffixes = {"rotary_emb.inv_freq"},
                               .tied_head = config.tied_head ? std::optional(0) : std::nullopt};
  description.summary = summary_of(family, description.model, config.width, config.vocabulary);
  return description;
}

ModelDescription describe_bert(ConfigFile& file) {
  const BertConfig config = read_bert_config(file);
  ModelDescription description{.model = make_bert(config),
                               .vocabulary = config.vocabulary,
                               .context = config.context,
                               .token_types = config.token_types,
                               .optional_prefix = "bert.",
                               .ignored_suffixes = {"position_ids"}};
  description.task_head = description.model.units.back()->traits().parameters;
  description.summary = summary_of("BERT for question answering", description.model, config.width, config.vocabulary);
  return description;
}

ModelDescription describe_family(ConfigFile& file, const std::string& type) {
  if (type == "bert") return describe_bert(file);
  return type == "gpt2" ? describe_gpt2(file) : describe_llama(file, type);
}

}  // namespace

ModelDescription describe_own_model(const std::string& name, const Model& model, const std::optional<Path>& folder) {
  check_model(model);
  return {.model = model,
          .config = {{"model_type", name}},
          .folder = folder,
          .summary = fmt::format("{} with {} parameters in {}", name, format_count(model.parameter_count()),
                                 counted(std::ssize(model.units), "unit"))};
}

ModelDescription describe_model(const std::optional<Path>& folder, ModelOverrides overrides) {
  ConfigFile file(folder, std::move(overrides));
  const std::string type = file.choice("model_type", "gpt2", {"gpt2", "llama", "mistral", "qwen2", "qwen3", "bert"});
  if (file.given("quantization_config")) {
    file.reject("quantization_config", "shardwise cannot train quantised weights. Use the model that they came from.");
  }
  ModelDescription description = describe_family(file, type);
  file.allow({"architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id", "torch_dtype",
              "transformers_version", "use_cache"});
  file.check_overrides();
  description.config = file.values();
  description.folder = folder;
  return description;
}

}  // namespace shardwise
