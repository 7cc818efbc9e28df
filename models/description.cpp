#include "models/description.h"

#include <fmt/format.h>

#include "runtime/check/model_check.h"
#include "runtime/io/text.h"

namespace shardwise {

ModelDescription describe_own_model(const std::string& name, const Model& model, const std::optional<Path>& folder) {
  check_model(model);
  return {.model = model,
          .config = {{"model_type", name}},
          .folder = folder,
          .summary = fmt::format("{} with {} parameters in {}", name, format_count(model.parameter_count()),
                                 counted(std::ssize(model.units), "unit"))};
}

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

std::string summary_of(const std::string& family, const Model& model, int64_t vocabulary) {
  const AttentionKind attention = model.largest_attention();
  return fmt::format(
      "{} with {} parameters: {}, width {}, {}{}, vocabulary {}", family, format_count(model.parameter_count()),
      counted(model.block_count(), "block"), model.units.front()->traits().output_width,
      counted(attention.heads, "head"),
      attention.group > 1 ? fmt::format(" on {}", counted(attention.heads / attention.group, "key head")) : "",
      vocabulary);
}

}  // namespace shardwise
