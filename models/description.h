// A model with all else that a run must know of it: its config.json, its sizes, and how folders name its tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/hf/config_file.h"
#include "models/objectives/objectives.h"

namespace shardwise {

class BridgedModule;

struct ModelDescription {
  bool finds_answers() const { return has_task(model, question_answering_task); }
  bool predicts_tokens() const { return has_task(model, causal_lm_task) || has_task(model, dpo_task); }
  bool has_scores() const { return !labels.empty(); }

  Model model{};
  Json config{};                 // complete, as it will be saved
  std::optional<Path> folder{};  // with its tokenizer; none for a fresh model
  std::string summary{};         // one line, for people
  int64_t vocabulary = 0;
  int64_t context = 0;
  std::optional<int32_t> end_token{};
  int64_t token_types = 0;  // the number of BERT's segments; 0 in other models

  std::string optional_prefix{};                // that a folder may leave off the tensors' names
  std::vector<std::string> ignored_suffixes{};  // of stored buffers that are not parameters
  std::optional<int> tied_head{};               // the parameter that also serves as lm_head.weight
  // Parameters that a pre-trained folder may lack altogether. A model that has any is saved under its own tensor names,
  // not the folder's.
  std::vector<int> task_head{};
  bool replaces_task_head = false;  // A stored one is for other labels.
  std::vector<int> pooler{};        // BERT's, which a folder may lack too
  // Present if the folder is bitsandbytes' NF4: the modules that its config leaves out of that.
  std::optional<std::vector<std::string>> unquantized_modules{};
  std::string stored_head_name{};  // if files call lm_head.weight otherwise
  bool may_grow = false;           // the vocabulary has been resized, so a folder's tables may have other rows
  std::vector<std::string> other_prefixes{};  // that a folder may have in place of the optional one
  // A folder's tensors outside the model's blocks, such as a vision tower, go into final/ as they are. So do its files.
  bool carries_other_tensors = false;

  std::vector<std::string> labels{};  // of a classifier's classes. A reward model and a regression have one
  bool data_decides_labels = false;   // Neither the config nor a stored head says which labels there are.

  std::shared_ptr<const BridgedModule> bridged{};  // null unless PyTorch runs the model
  std::set<std::string> other_tied{};              // parameters that several modules share, apart from a tied head
};

// Describes a model that a program has brought along.
ModelDescription describe_own_model(const std::string& name, const Model& model, const std::optional<Path>& folder);

// For the families' own files.
std::optional<int32_t> read_end_token(ConfigFile& file, int64_t vocabulary, const Json& fallback);
std::string summary_of(const std::string& family, const Model& model, int64_t vocabulary);

}  // namespace shardwise
