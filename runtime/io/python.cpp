#include "runtime/io/python.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <system_error>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/file.h"
#include "runtime/io/process.h"
#include "runtime/io/text.h"

namespace shardwise {

namespace {

constexpr int start_seconds = 55;
// A cluster's wrapper, or a sitecustomize.py, may print something of its own before the script's first line.
constexpr std::string_view greeting = "shardwise's script has started: ";

}  // namespace

PythonChild::PythonChild(const char* script, const Library& library) {
  // The working directory leaves the path, since it may hold a json.py of the user's own.
  const std::string program = fmt::format(
      "import sys\nsys.path[:] = filter(None, sys.path)\nstate = 'ready'\n"
      "try: import {0}\n"
      "except Exception as error:\n"
      "    missing = isinstance(error, ModuleNotFoundError) and error.name == '{0}'\n"
      "    state = 'missing' if missing else ' '.join((type(error).__name__ + ': ' + str(error)).split())\n"
      "print(\"{1}\" + state, flush=True)\n"
      "if state != 'ready': sys.exit()\n{2}",
      library.module, greeting, script);
  const std::string named = with_home_expanded(environment("SHARDWISE_PYTHON"));
  // mpirun may put /usr/bin first in the PATH, and then only `python` is still that of a virtual environment.
  const std::vector<std::string> pythons =
      named.empty() ? std::vector<std::string>{"python3", "python", "/usr/bin/python3"} : std::vector{named};
  std::string fault;
  for (const std::string& python : pythons) {
    const std::string state = start(python, program) ? await_start() : "missing";
    if (state == "ready") return;
    end();
    if (fault.empty() && state != "missing") fault = fmt::format("{} fails to import that: {}", python, state);
  }
  if (!fault.empty()) {
    refuse("{} need Python with {}, and {}\nRepair it, or name another Python in SHARDWISE_PYTHON.", library.needed_for,
           library.module, fault);
  }
  refuse(
      "{} need Python 3.9 or later with {}, and {} cannot import that.\nRun {}, "
      "or name another Python in SHARDWISE_PYTHON.",
      library.needed_for, library.module, listed(pythons, "and"), library.how_to_install);
}

std::string PythonChild::await_start() {
  using Clock = std::chrono::steady_clock;
  constexpr size_t most_kept = 4096;
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(start_seconds);
  std::string output;
  while (output.find(greeting) == std::string::npos || !output.ends_with('\n')) {
    const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return fmt::format("it has not answered for {} seconds.", start_seconds);
    if (pollfd waiting{socket_, POLLIN, 0}; ::poll(&waiting, 1, static_cast<int>(left)) <= 0) continue;
    std::array<char, most_kept> part{};
    const ssize_t count = ::recv(socket_, part.data(), part.size(), 0);
    if (count <= 0) return output.empty() ? "missing" : "it ended after printing " + output;
    if (output.size() > most_kept && output.find(greeting) == std::string::npos)
      output.erase(0, output.size() - most_kept);
    output.append(part.data(), count);
  }
  const size_t start = output.find(greeting) + greeting.size();
  return output.substr(start, output.find('\n', start) - start);
}

bool PythonChild::start(const std::string& python, const std::string& script) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot make a socket for Python");
  socket_ = ends[0];
  process_ = start_process({python, "-c", script}, ends[1], ends[1]).value_or(-1);
  ::close(ends[1]);
  return process_ > 0;
}

void PythonChild::end() {
  if (socket_ >= 0) ::close(std::exchange(socket_, -1));
  if (process_ <= 0) return;
  ::kill(process_, SIGKILL);
  await_process(std::exchange(process_, -1));
}

std::optional<std::string> PythonChild::ask(std::string_view line) {
  if (!tell(line)) return std::nullopt;
  while (!has_ended_) {
    if (std::optional<std::string> answer = listen(std::chrono::hours(1))) return answer;
  }
  return std::nullopt;
}

bool PythonChild::tell(std::string_view line) const {
  const std::string whole = std::string(line) + '\n';
  for (std::string_view rest = whole; !rest.empty();) {
    const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return true;
}

std::optional<std::string> PythonChild::listen(std::chrono::milliseconds patience) {
  std::array<char, 1 << 14> part;
  size_t end = received_.find('\n');
  while (end == std::string::npos) {
    if (pollfd waiting{socket_, POLLIN, 0}; ::poll(&waiting, 1, static_cast<int>(patience.count())) <= 0)
      return std::nullopt;
    const ssize_t count = ::recv(socket_, part.data(), part.size(), 0);
    has_ended_ = count == 0 || (count < 0 && errno != EINTR);
    if (has_ended_) return std::nullopt;
    const size_t searched = received_.size();
    received_.append(part.data(), std::max<ssize_t>(count, 0));
    end = received_.find('\n', searched);
  }
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return line;
}

}  // namespace shardwise
