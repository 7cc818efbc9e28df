// Checks a user's model for consistency, before anything is planned for it.
#pragma once

#include "runtime/model.h"

namespace shardwise {

// Throws an InputError that names the first parameter, input or unit that is wrong.
void check_model(const Model& model);

}  // namespace shardwise
