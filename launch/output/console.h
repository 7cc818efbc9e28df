// The console output. Only rank 0 prints it, and on a terminal the bottom line can be redrawn.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardwise {

// The columns of the terminal that the user sees, or none if output goes to a file or a pipe.
std::optional<int> terminal_width();

class Console {
 public:
  explicit Console(bool speaks);

  // None on a log, and on the ranks that do not speak.
  std::optional<int> width() const { return width_; }

  void line(std::string_view text);
  void warning(std::string_view text);
  void error(std::string_view text);
  // Replaces the bottom line. Later lines appear above it; an empty text removes it.
  void status(std::string text);
  // Throws if a line could not be written, unless that was because its reader had left.
  void check_written() const;

 private:
  void print(bool to_errors, std::string_view label, std::string_view text);

  bool speaks_;
  std::optional<int> width_;
  std::string status_;
  int write_error_ = 0;
};

}  // namespace shardwise
