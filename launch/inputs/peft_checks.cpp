#include "launch/inputs/peft_checks.h"

#include <algorithm>

#include "launch/config/keys.h"
#include "models/families/table.h"
#include "models/hf/text_files.h"

namespace shardwise {
namespace {

constexpr const char* way_round =
    "Set lora.allow_changed_base to true, and use the adapter through `shardwise export --merge`, whose model has "
    "all of this.";

// Whether a key of config.json leaves a trained model's logits as they are. PEFT resizes the tables by itself.
bool is_harmless(const std::string& key, const Json& config) {
  if (key == "max_position_embeddings") return config.value("rope_scaling", Json()).is_null();
  return key.find("dropout") != std::string::npos || key.ends_with("pdrop") || key.ends_with("_token_id") ||
         key == "initializer_range" || key == "output_router_logits" || key == "router_aux_loss_coef" ||
         key == "vocab_size" || key == "id2label" || key == "label2id" || key == "problem_type" ||
         affected_by("model." + key) != Affects::results;
}

void check_config(const Settings& settings, const OpenModel& model, const Path& base) {
  const ModelOverrides overrides = settings.model.overrides();
  const Json& own = model.description.config;
  const Json theirs = model.description.bridged ? read_json_object(base / "config.json")
                                                : describe_model(base / "config.json", {}).config;
  const auto is_kept = [](const std::string& key, const Json& config, const Json& other) {
    return is_harmless(key, config) || config.value(key, Json()) == other.value(key, Json());
  };
  for (const auto& [key, entry] : overrides) {
    bool keeps_base = is_kept(key, own, theirs);
    if (key == "text_config" && entry.value.is_object() && own.contains(key) && theirs.contains(key)) {
      keeps_base = true;
      for (const auto& member : entry.value.items()) keeps_base &= is_kept(member.key(), own[key], theirs[key]);
    }
    if (keeps_base) continue;
    refuse("{}: model.{} changes the base, but PEFT would load the adapter onto the base as it was.\n{}", entry.origin,
           key, way_round);
  }
}

void check_end_token(const Settings& settings, OpenModel& model, const TextTools& text, const Path& base) {
  const DataSettings& data = settings.data;
  const Tokenizer* tokenizer = text.loaded_tokenizer();
  const bool changes_tokenizer =
      data.tokenizer.has_value() || data.add_special_tokens.has_value() || data.eos_token.has_value();
  std::optional<int32_t> end = tokenizer != nullptr && changes_tokenizer ? tokenizer->end_token() : std::nullopt;
  if (text.loaded_chat() != nullptr) end = text.loaded_chat()->end_token();
  Ids stops = end_tokens_in(base / generation_config_name);
  if (stops.empty()) stops = end_tokens_in(base / "config.json");
  std::erase_if(stops, [&](int32_t id) { return id >= model.description.vocabulary; });
  if (!end || tokenizer == nullptr || stops.empty() || std::ranges::count(stops, *end) > 0) return;
  const std::string problem =
      fmt::format("answers end with {}, at which the base does not stop", shown(tokenizer->text_of(*end)));
  if (changes_tokenizer || data.chat_template.has_value())
    refuse("{}: {}, so under PEFT the adapter would write on.\n{}", settings.tuning.lora.origin(), problem, way_round);
  // The run changes nothing here: the base's own files disagree with each other.
  model.warnings.push_back(
      fmt::format("by the base's own chat template, {}. Under PEFT, pass eos_token_id={} to generate(). A merged model "
                  "stops by itself.",
                  problem, *end));
}

}  // namespace

void check_peft_loads_it(const Settings& settings, OpenModel& model, const TextTools& text) {
  const std::optional<Path>& base = model.source.base;
  if (!model.tuning.adapter || !base || *settings.tuning.allow_changed_base) return;
  if (!settings.model.overrides().empty()) check_config(settings, model, *base);
  if (model.description.predicts_tokens()) check_end_token(settings, model, text, *base);
}

}  // namespace shardwise
