// A broken rule. Like a fault on a real GPU, the first one makes every later call fail.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace shardwise::emulator {

class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Arguments>
void require(bool holds, fmt::format_string<Arguments...> otherwise, Arguments&&... arguments) {
  if (!holds) throw Fault(fmt::format(otherwise, std::forward<Arguments>(arguments)...));
}

void record(const Fault& fault);
// Null if there is none.
const char* fault_message();

// Throws unless this thread has chosen its GPU, and is not in a host function.
void check_caller();

// The body of an entry point. False if it, or any before it, broke a rule.
template <class Body>
bool attempt(const Body& body) {
  if (fault_message() != nullptr) return false;
  try {
    check_caller();
    body();
  } catch (const Fault& fault) {
    record(fault);
  }
  return fault_message() == nullptr;
}

}  // namespace shardwise::emulator
