// Child processes: the programs that do the jobs of Python's ecosystem.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

namespace shardwise {

// Starts the program that the first of `words` names in the PATH, with the given descriptors as its standard streams.
// No shell sees the words. There is no process if there is no such program.
// `variables`, as NAME=VALUE, apply unless this process has set them.
std::optional<pid_t> start_process(std::vector<std::string> words, int input, int output, int errors = STDERR_FILENO,
                                   std::vector<std::string> variables = {});

// Returns the status as waitpid() gives it, which is 0 for success.
int await_process(pid_t process);

}  // namespace shardwise
