#include "models/families/table.h"

#include <algorithm>
#include <array>

#include "models/families/bert.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "models/hf/bitsandbytes.h"

namespace shardwise {
namespace {

struct Family {
  std::string_view model_type;
  // It reads or refuses every key that changes the maths.
  ModelDescription (*describe)(ConfigFile& file);
};

constexpr std::array families{
    Family{"gpt2", describe_gpt2},                     //
    Family{"llama", describe_llama},                   //
    Family{"mistral", describe_llama},                 //
    Family{"qwen2", describe_llama},                   //
    Family{"qwen3", describe_llama},                   //
    Family{"qwen3_moe", describe_qwen3_moe},           //
    Family{"qwen3_5_text", describe_qwen3_5},          //
    Family{"qwen3_5_moe_text", describe_qwen3_5_moe},  //
    Family{"gemma3_text", describe_gemma3},            //
    Family{"phi3", describe_phi3},                     //
    Family{"olmo2", describe_olmo2},                   //
    Family{"smollm3", describe_smollm3},               //
    Family{"granite", describe_granite},               //
    Family{"gpt_neox", describe_gpt_neox},             //
    Family{"bert", describe_bert},                     //
};

// A model that also reads images. Its text_config describes one of the families, which is trained alone.
struct MultimodalType {
  std::string_view model_type;
  const char* text_type;
};

constexpr std::array multimodal_types{MultimodalType{"qwen3_5", "qwen3_5_text"},
                                      MultimodalType{"qwen3_5_moe", "qwen3_5_moe_text"},
                                      MultimodalType{"gemma3", "gemma3_text"}, MultimodalType{"mistral3", "mistral"}};

ModelDescription completed(ModelDescription description, ConfigFile& file) {
  file.allow({"architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id", "torch_dtype",
              "transformers_version", "use_cache"});
  file.check_overrides();
  description.config = file.values();
  return description;
}

ModelDescription describe_family(ConfigFile& file, const std::string& type) {
  return completed(std::ranges::find(families, type, &Family::model_type)->describe(file), file);
}

// transformers ties the head by the outer config. Folders that leave that out mean what their text model has.
ModelDescription describe_text_model(ConfigFile& file, const char* text_type) {
  constexpr const char* tie_key = "tie_word_embeddings";
  constexpr const char* end_key = "eos_token_id";
  ConfigFile text = file.section("text_config");
  if (file.given(tie_key) && (file.overridden(tie_key) || !text.overridden(tie_key)))
    text.set(tie_key, file.flag(tie_key, false));
  if (file.given(end_key) && (file.overridden(end_key) || !text.given(end_key)))
    text.set(end_key, file.values()[end_key]);
  ModelDescription description = describe_family(text, text.choice("model_type", text_type, {text_type}));
  file.set("text_config", description.config);
  file.set(tie_key, description.tied_head.has_value());
  file.allow({tie_key});
  description.other_prefixes = {"language_model.model.", "language_model.", "model.language_model.model."};
  description.carries_other_tensors = true;
  return completed(std::move(description), file);
}

// A fresh model has no part for images.
ModelOverrides for_text_model(ModelOverrides overrides, const char* text_type) {
  if (overrides.contains("text_config") && overrides["text_config"].value.is_object()) {
    const ModelOverride section = overrides.extract("text_config").mapped();
    for (const auto& [key, value] : section.value.items())
      overrides.try_emplace(key, ModelOverride{value, section.origin});
  }
  overrides["model_type"].value = text_type;
  return overrides;
}

}  // namespace

std::vector<std::string> built_in_families() {
  std::vector<std::string> types;
  std::ranges::transform(families, std::back_inserter(types),
                         [](const Family& one) { return std::string(one.model_type); });
  for (const MultimodalType& one : multimodal_types) types.emplace_back(one.model_type);
  return types;
}

bool is_built_in_family(const std::string& model_type) {
  return std::ranges::count(built_in_families(), model_type) > 0;
}

ModelDescription describe_model(const std::optional<Path>& config, const ModelOverrides& overrides) {
  ConfigFile file(config, overrides);
  const std::string type = file.choice("model_type", "gpt2", built_in_families());
  const auto* const multimodal = std::ranges::find(multimodal_types, type, &MultimodalType::model_type);
  const bool reads_images = multimodal != multimodal_types.end();
  if (reads_images && file.fresh()) return describe_model(config, for_text_model(overrides, multimodal->text_type));
  const auto unquantized_modules = read_quantization_config(file);
  ModelDescription description =
      reads_images ? describe_text_model(file, multimodal->text_type) : describe_family(file, type);
  description.unquantized_modules = unquantized_modules;
  return description;
}

}  // namespace shardwise
