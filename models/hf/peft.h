// LoRA adapters in the folders that PEFT reads and writes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/description.h"
#include "runtime/tuning.h"
#include "runtime/weights.h"

namespace shardwise {

constexpr const char* adapter_config_name = "adapter_config.json";
constexpr const char* adapter_weights_stem = "adapter_model";
constexpr int64_t largest_lora_rank = 1 << 14;

// What adapter_config.json says.
struct AdapterConfig {
  Lora lora{};
  Json target_modules{};  // a list of names, a regular expression, or "all-linear"
  std::vector<std::string> modules_to_save{};
  std::string base{};      // a folder or a hub name; empty if it names none
  int64_t table_rows = 0;  // of the token tables that the adapter has saved whole, if it has any
  std::vector<std::string> target_parameters{};
  bool has_scores = false;  // It is for sequence classification.
  int64_t classes = 0;      // of the head that it has saved for that
};

ValueRule target_modules_rule();
ValueRule module_names_rule();

// Refuses by name every setting that shardwise lacks.
AdapterConfig read_adapter_config(const Path& folder);
// After resize_token_embeddings, PEFT saves the embedding and the head whether or not modules_to_save names them. This
// adds them to that list, and notes their rows.
void note_saved_tables(const Path& folder, AdapterConfig& config);
// PEFT's task_type.
const char* peft_task_of(const ModelDescription& description);
void write_adapter_config(const Path& folder, const AdapterConfig& config, const ModelDescription& description);

// What PEFT's files call each trained tensor of a model with adapters.
std::map<std::string, std::string> peft_names(const Model& model);

// The trained tensors of `model`. It refuses a folder that lacks one of them, or has any other.
TensorSources open_adapter_weights(const Path& folder, const Model& model);

}  // namespace shardwise
