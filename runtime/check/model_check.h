// What a user's model must be, before anything is planned for it.
#pragma once

#include "runtime/model.h"

namespace shardwise {

// Refuses the first thing in it that cannot be trained, by name.
void check_model(const Model& model);

}  // namespace shardwise
