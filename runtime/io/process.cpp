#include "runtime/io/process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace shardwise {

std::optional<pid_t> start_process(std::vector<std::string> words, int input, int output, int errors,
                                   std::vector<std::string> variables) {
  std::vector<char*> environment;
  for (char** own = environ; *own != nullptr; ++own) environment.push_back(*own);
  for (std::string& variable : variables) {
    const std::string name = variable.substr(0, variable.find('=') + 1);
    if (std::ranges::none_of(environment, [&](std::string_view own) { return own.starts_with(name); }))
      environment.push_back(variable.data());
  }
  environment.push_back(nullptr);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  if (input != STDIN_FILENO) ::posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (errors != STDERR_FILENO) ::posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
  pid_t process = 0;
  const int error =
      ::posix_spawnp(&process, arguments.front(), &actions, nullptr, arguments.data(), environment.data());
  ::posix_spawn_file_actions_destroy(&actions);
  return error == 0 ? std::optional(process) : std::nullopt;
}

int await_process(pid_t process) {
  int status = 0;
  while (::waitpid(process, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace shardwise
