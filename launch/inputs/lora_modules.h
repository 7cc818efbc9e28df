// The modules that `target_modules`, `target_parameters` and `modules_to_save` name, by PEFT's rules.
#pragma once

#include <functional>
#include <string>

#include "models/hf/peft.h"

namespace shardwise {

// Throws an error about one of those keys. `rest` follows "KEY is VALUE, but ".
using ModuleErrors = std::function<void(const std::string& key, const std::string& rest)>;

// All is frozen but the adapters and the modules to save. As in PEFT, saving a tied embedding or head unties the two,
// and a task's own head is always saved.
Tuning lora_tuning(const AdapterConfig& adapter, const ModelDescription& description, const ModuleErrors& reject);

// Refuses a name that matches nothing. PEFT passes over those, so a stored adapter may have them.
void check_module_names(const AdapterConfig& adapter, const ModelDescription& description, const ModuleErrors& reject);

// With "all-linear" spelt out and the task's head among the modules to save, since not every reader knows those rules.
AdapterConfig as_peft_saves_it(AdapterConfig adapter, const ModelDescription& description, const Tuning& tuning);

}  // namespace shardwise
