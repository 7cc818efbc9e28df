#include "launch/output/console.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>

#include "runtime/io/file.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";

// Open MPI hands each rank a terminal whatever its own output is, so it is mpirun's output that counts.
std::optional<Path> mpirun_output() {
  constexpr int most_wrappers = 8;
  int process = ::getppid();
  for (int depth = 0; depth < most_wrappers && process > 1; ++depth) {
    std::ifstream status(fmt::format("/proc/{}/status", process));
    std::string word;
    std::string name;
    status >> word >> name;
    if (name.starts_with("mpirun") || name.starts_with("mpiexec") || name == "orterun" || name.starts_with("prte")) {
      return name == "prted" ? std::nullopt : std::optional<Path>(fmt::format("/proc/{}/fd/1", process));
    }
    while (status >> word && word != "PPid:") {
    }
    if (!(status >> process)) break;
  }
  return std::nullopt;
}

std::optional<int> width_of(int descriptor) {
  winsize size{};
  if (::ioctl(descriptor, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::optional<int> terminal_width() {
  if (environment("TERM") == "dumb") return std::nullopt;
  if (environment("OMPI_COMM_WORLD_SIZE").empty()) return width_of(STDOUT_FILENO);
  const std::optional<Path> output = mpirun_output();
  std::error_code ignored;
  if (!output || !is_character_file(*output, ignored)) return std::nullopt;
  const int descriptor = ::open(output->c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  const std::optional<int> width = width_of(descriptor);
  ::close(descriptor);
  return width;
}

Console::Console(bool speaks) : speaks_(speaks), width_(speaks ? terminal_width() : std::nullopt) {}

void Console::line(std::string_view text) { print(false, "", text); }

void Console::warning(std::string_view text) { print(false, "warning: ", text); }

void Console::error(std::string_view text) {
  status("");
  print(true, "error: ", text);
}

void Console::status(std::string text) {
  if (!width_ || text == status_) return;
  status_ = std::move(text);
  std::fputs(fmt::format("{}{}", erase_line, status_).c_str(), stdout);
  std::fflush(stdout);
}

void Console::print(bool to_errors, std::string_view label, std::string_view text) {
  if (!speaks_) return;
  std::string output = fmt::format("{}{}", status_.empty() ? "" : erase_line, label);
  // Messages quote users' files, whose control characters must not steer the terminal.
  for (const char letter : printable(text)) {
    output += letter;
    if (letter == '\n') output.append(label.size(), ' ');
  }
  output += "\n" + status_;
  std::FILE* stream = to_errors ? stderr : stdout;
  if (std::fputs(output.c_str(), stream) == EOF || std::fflush(stream) == EOF) write_error_ = errno;
}

void Console::check_written() const {
  if (write_error_ != 0 && write_error_ != EPIPE)
    throw std::system_error(write_error_, std::generic_category(), "standard output cannot be written");
}

}  // namespace shardwise
