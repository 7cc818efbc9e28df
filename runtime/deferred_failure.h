// Holds back an exception of one rank, such as from a sample that cannot be read, until all ranks can throw together.
// Meanwhile the rank still joins every collective, so no other is left waiting.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>

#include "runtime/communicator.h"

namespace shardwise {

// Any thread may call attempt() and has_failed().
class DeferredFailure {
 public:
  // A job of one rank has nobody to wait for, and so defers nothing.
  explicit DeferredFailure(int ranks = 1) : defers_(ranks > 1) {}

  // Runs `work`, unless something has failed before. Returns whether it has run to its end.
  bool attempt(const std::function<void()>& work);
  bool has_failed() const { return has_failed_; }

  // Throws the first exception, if there is one.
  void rethrow() const;
  // Every rank calls it while no plan runs. If any has failed, all throw a SharedError.
  void throw_together(Communicator& communicator) const;

 private:
  bool defers_;
  std::atomic<bool> has_failed_ = false;
  mutable std::mutex mutex_;
  std::exception_ptr first_;
};

}  // namespace shardwise
