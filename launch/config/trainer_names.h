// The names that the Hugging Face Trainer and TRL have for shardwise's keys.
#pragma once

#include <vector>

#include "launch/config/config.h"

namespace shardwise {

// An argument that takes the same values as a key.
struct Spelling {
  const char* theirs;
  const char* ours;
  bool needs_peft = false;  // TRL passes it over without use_peft
  Json peft_default{};
};
const std::vector<Spelling>& trainer_spellings();

// Gives each key the value of its other name. Two that disagree are refused.
void apply_trainer_names(Config& config);

}  // namespace shardwise
