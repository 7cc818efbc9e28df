// PEFT loads an adapter onto its base as that folder stands. It reads neither the config nor the end tokens that lie
// beside the adapter.
#pragma once

#include "launch/inputs/open_model.h"
#include "launch/inputs/text_tools.h"

namespace shardwise {

// Refuses to train an adapter that needs either of them, unless lora.allow_changed_base is set.
void check_peft_loads_it(const Settings& settings, OpenModel& model, const TextTools& text);

}  // namespace shardwise
