// The commands, each of which has a file of its own. A failure that all ranks know of is thrown as a SharedError.
#pragma once

#include <cstdint>

#include "launch/commands/options.h"
#include "launch/output/console.h"
#include "runtime/communicator.h"

namespace shardwise {

enum class Ending : uint8_t { done, stopped };

// Every rank calls these.
Ending train_command(const Request& request, Communicator& communicator, Console& console);
void eval_command(const Request& request, Communicator& communicator, Console& console);
void bench_command(const Request& request, Communicator& communicator, Console& console);
void selftest_command(const Request& request, Communicator& communicator, Console& console);
void calibrate_command(const Request& request, Communicator& communicator, Console& console);

// These are the work of one process, which may use so many cores.
void plan_command(const Request& request, int cores, Console& console);
void tokenize_command(const Request& request, int cores, Console& console);
void generate_command(const Request& whole_request, int cores, Console& console);
void export_command(const Request& request, int cores, Console& console);
void cache_command(const Request& request, int cores, Console& console);
void schema_command(const Request& request, int cores, Console& console);

}  // namespace shardwise
