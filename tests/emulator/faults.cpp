#include "emulator/faults.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "emulator/emulator.h"

namespace shardwise::emulator {
namespace {

struct FirstFault {
  // A fault in a call whose status nobody reads, such as a destructor's, must not pass.
  ~FirstFault() {
    if (message.empty()) return;
    std::fprintf(stderr, "the process ends after a fault in the %s\n", message.c_str());
    std::fflush(nullptr);
    std::_Exit(1);
  }

  std::mutex mutex;
  std::string message;
} first_fault;

}  // namespace

void record(const Fault& fault) {
  const std::lock_guard lock(first_fault.mutex);
  if (first_fault.message.empty()) first_fault.message = std::string("emulator: ") + fault.what();
}

const char* fault_message() {
  const std::lock_guard lock(first_fault.mutex);
  return first_fault.message.empty() ? nullptr : first_fault.message.c_str();
}

std::string take_fault() {
  const std::lock_guard lock(first_fault.mutex);
  return std::exchange(first_fault.message, "");
}

}  // namespace shardwise::emulator
