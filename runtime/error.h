// The kinds of failure that callers tell apart. Anything else is a std::exception on one rank.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace shardwise {

// Something that the user can fix: a config, a data file or a model folder.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A job needs more memory than there is, or than its config allows.
class Shortfall : public InputError {
 public:
  using InputError::InputError;
};

// Every rank throws it at the same point, so one can report it and all can leave in good order.
class SharedError : public std::runtime_error {
 public:
  SharedError(const std::string& message, bool bad_input) : std::runtime_error(message), bad_input_(bad_input) {}
  bool bad_input() const { return bad_input_; }

 private:
  bool bad_input_;
};

// What fail_together() makes of a Shortfall.
class SharedShortfall : public SharedError {
 public:
  explicit SharedShortfall(const std::string& message) : SharedError(message, /*bad_input=*/true) {}
};

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw InputError(fmt::format(format, std::forward<Arguments>(arguments)...));
}

// For mistakes in the program, not in its input.
inline void expect(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

}  // namespace shardwise
