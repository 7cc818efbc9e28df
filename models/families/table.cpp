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
    Family{"gpt2", describe_gpt2},           //
    Family{"llama", describe_llama},         //
    Family{"mistral", describe_llama},       //
    Family{"qwen2", describe_llama},         //
    Family{"qwen3", describe_llama},         //
    Family{"gemma3_text", describe_gemma3},  //
    Family{"phi3", describe_phi3},           //
    Family{"olmo2", describe_olmo2},         //
    Family{"smollm3", describe_smollm3},     //
    Family{"granite", describe_granite},     //
    Family{"gpt_neox", describe_gpt_neox},   //
    Family{"bert", describe_bert},           //
};

}  // namespace

std::vector<std::string> built_in_families() {
  std::vector<std::string> types(families.size());
  std::ranges::transform(families, types.begin(), &Family::model_type);
  return types;
}

bool is_built_in_family(const std::string& model_type) {
  return std::ranges::count(families, model_type, &Family::model_type) > 0;
}

ModelDescription describe_model(const std::optional<Path>& config, ModelOverrides overrides) {
  ConfigFile file(config, std::move(overrides));
  const std::string type = file.choice("model_type", "gpt2", built_in_families());
  const auto unquantized_modules = read_quantization_config(file);
  ModelDescription description = std::ranges::find(families, type, &Family::model_type)->describe(file);
  file.allow({"architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id", "torch_dtype",
              "transformers_version", "use_cache"});
  file.check_overrides();
  description.config = file.values();
  description.unquantized_modules = unquantized_modules;
  return description;
}

}  // namespace shardwise
