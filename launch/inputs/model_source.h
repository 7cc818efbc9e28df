// The folders that a model comes from. What users name is a Hugging Face folder, or else what a run has trained: a PEFT
// folder or a checkpoint. That may hold only a part of the model, and then names the base that has the rest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "models/hf/hub.h"
#include "models/hf/peft.h"
#include "sharding/job.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

// The model's config.json has this name in a PEFT folder, which transformers would otherwise take for a whole model's.
constexpr const char* base_config_name = "base_config.json";
constexpr const char* base_note_name = "base_model.json";
// In output_dir, beside final/: the base's absolute path, by which shardwise finds it from any working directory.
constexpr const char* base_pointer_name = ".base_folder";

// The record that a run with frozen tensors keeps of its base model: base_model.json.
struct BaseNote {
  void write(const Path& beside) const;

  std::string name{};    // a hub name or a path, as the config gave it. All three are empty for a fresh base
  std::string folder{};  // absolute. A folder that may be published leaves it out
  std::string hash{};    // of its files of weights
  uint64_t seed = 0;     // for the fresh tensors that the base's folder lacks
  std::vector<std::string> freeze{};
  bool nf4 = false;
  std::string revision{};   // of a base on the hub
  bool is_bridged = false;  // PyTorch has run the model, and has drawn any fresh weights
};

struct ModelSource {
  std::optional<Path> config{};   // none for a fresh model
  std::optional<Path> base{};     // none for that either, or for a checkpoint of the whole model
  std::string base_name{};        // a hub name or a path, as it was given
  bool uses_stated_base = false;  // model.base has had a use
  bool uses_lora_from = false;

  std::optional<Path> trained{};
  std::optional<AdapterConfig> adapter{};  // `adapter`, `checkpoint` and `note` come from the folder `trained`.
  std::optional<Checkpoint> checkpoint{};
  std::optional<BaseNote> note{};
};

bool is_checkpoint(const Path& folder);
bool is_peft_folder(const Path& folder);

// From model.from, model.base and lora.from. It downloads what is missing.
ModelSource locate_model(const Settings& settings, Needs needs, Mode mode, Hub& hub);

BaseNote read_base_note(const Path& path);

}  // namespace shardwise
