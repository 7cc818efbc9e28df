// Treats SIGTERM, SIGINT and SIGUSR1 as a request to save and stop.
#pragma once

#include <string>

namespace shardwise {

// The exit status after that, which is EX_TEMPFAIL.
constexpr int stopped_status = 75;

// It is set in the ranks that --ranks starts.
constexpr const char* supervised_variable = "SHARDWISE_SUPERVISED";

// From now on those signals only set a flag. A second SIGINT ends the process, as someone at a terminal expects.
void catch_stop_signals();
bool stop_was_requested();
void forget_stop_request();

// Tells the user how to make that request, under the launcher that started this process.
std::string how_to_stop();

}  // namespace shardwise
