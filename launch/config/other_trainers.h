// Recognises the recipes of axolotl and LLaMA-Factory, whose keys are not TRL's.
#pragma once

#include "launch/config/sources.h"

namespace shardwise {

// A sentence on a key that the scripts around TRL often add, or nothing for any other key.
std::string advice_on_script_key(const std::string& key);

// The one message gives our key for each key that is the other trainer's own.
void refuse_other_trainers_recipe(const Source& source);

}  // namespace shardwise
