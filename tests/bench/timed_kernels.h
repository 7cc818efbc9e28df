// Devices that note, for each kind of kernel, the time that it took and the least work that it needs.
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

// A CPU with one thread a stream, whose own clock leaves out the time in which another had the core. Products with a
// side of `vocabulary` are the head's.
std::unique_ptr<Device> make_timed_device(Ledger& ledger, int64_t vocabulary);

// Times a GPU's compute stream with events. The ledger gets the times when the device is synchronized.
std::unique_ptr<Device> make_timed_gpu(std::unique_ptr<Device> gpu, Ledger& ledger, int64_t vocabulary);

}  // namespace shardwise
