// The first failure of work that runs away from the launching thread, kept until that thread asks.
#pragma once

#include <exception>
#include <mutex>
#include <utility>

namespace shardwise::cuda {

class Failure {
 public:
  void set(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (!first_) first_ = std::move(failure);
  }
  void rethrow() const {
    const std::lock_guard lock(mutex_);
    if (first_) std::rethrow_exception(first_);
  }

 private:
  mutable std::mutex mutex_;
  std::exception_ptr first_;
};

}  // namespace shardwise::cuda
