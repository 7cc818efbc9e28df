// A CPU device that notes, for each kind of kernel, the processor time that it took and the least work that it needs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/device.h"

namespace shardwise {

struct Spent {
  double seconds = 0;
  double flops = 0;
  double bytes = 0;  // of its operands and results, once each
};

class Ledger {
 public:
  void add(const std::string& kind, const Spent& spent);
  std::map<std::string, Spent> take();

 private:
  std::mutex mutex_;
  std::map<std::string, Spent> kinds_;
};

// It has one thread a stream, whose own clock leaves out the time in which another had the core. Products with a side
// of `vocabulary` are the head's.
std::unique_ptr<Device> make_timed_device(Ledger& ledger, int64_t vocabulary);

}  // namespace shardwise
