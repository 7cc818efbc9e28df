// What to tell a user whose rows have no known format.
#pragma once

#include <string>

#include "runtime/io/json.h"

namespace shardwise {

// A sentence on data.columns. It proposes a value only where the row leaves no doubt which field is which.
std::string advise_on_columns(const OrderedJson& row);

}  // namespace shardwise
