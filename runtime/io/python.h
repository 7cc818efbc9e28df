// A Python script as a child process, for the jobs that belong to Python's own libraries. It answers each line that it
// is sent with one line. Data reaches it through a socket, and never through its command line.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace shardwise {

class PythonChild {
 public:
  struct Library {
    const char* module;
    const char* how_to_install;
    const char* needed_for;
  };

  // It runs in $SHARDWISE_PYTHON, or else in the first of python3, python and /usr/bin/python3 that has the library.
  // Without one, it throws an InputError that says what to install, or gives Python's own reason.
  PythonChild(const char* script, const Library& library);
  PythonChild(const PythonChild&) = delete;
  PythonChild& operator=(const PythonChild&) = delete;
  ~PythonChild() { end(); }

  // The line feed that ends the request is added, and that of the answer is removed. There is no answer if the child
  // has ended.
  std::optional<std::string> ask(std::string_view line);

  // For a child that speaks when it likes. tell() returns false if the child has ended.
  bool tell(std::string_view line) const;
  // The next line, or none if the child has said nothing in that time or has ended.
  std::optional<std::string> listen(std::chrono::milliseconds patience);
  bool has_ended() const { return has_ended_; }

 private:
  bool start(const std::string& python, const std::string& script);
  // Returns "ready", "missing" if the library is not installed, or else what went wrong.
  std::string await_start();
  void end();

  pid_t process_ = -1;
  int socket_ = -1;
  std::string received_;  // beyond the lines that have been returned
  bool has_ended_ = false;
};

}  // namespace shardwise
