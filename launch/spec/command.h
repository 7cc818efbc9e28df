// What the command line can ask for.
#pragma once

#include <cstdint>

namespace shardwise {

enum class Command : uint8_t { train, eval, plan, selftest, tokenize, generate, export_model, calibrate, schema };

}  // namespace shardwise
