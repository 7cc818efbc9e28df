// SIGTERM, SIGINT and SIGUSR1 as a request to save and stop.
#pragma once

namespace shardwise {

// From now on they only set a flag. A second SIGINT ends the process, as someone at a terminal expects.
void catch_stop_signals();
bool stop_was_requested();

}  // namespace shardwise
