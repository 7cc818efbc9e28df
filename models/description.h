// Turns a config.json, or its keys alone, into a model. No weights are read.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/hf/config_file.h"
#include "runtime/model.h"

namespace shardwise {

struct ModelDescription {
  Model model{};
  Json config{};                 // complete, as it will be saved
  std::optional<Path> folder{};  // none for a fresh model
  std::string summary{};         // for people
  int64_t vocabulary = 0;
  int64_t context = 0;
  std::optional<int32_t> end_token{};
  int64_t token_types = 0;  // of a model that finds answers; any other has none

  // How folders name its tensors.
  std::string optional_prefix{};
  std::vector<std::string> ignored_suffixes{};  // of buffers that are no parameters
  std::optional<int> tied_head{};               // the parameter that serves as lm_head.weight too
  // Parameters that a pre-trained folder may lack altogether. Such a model is saved under its own names, not the
  // folder's.
  std::vector<int> task_head{};

  bool finds_answers() const { return token_types > 0; }
};

ModelDescription describe_model(const std::optional<Path>& folder, ModelOverrides overrides);
// One that a program has brought along.
ModelDescription describe_own_model(const std::string& name, const Model& model, const std::optional<Path>& folder);

}  // namespace shardwise
