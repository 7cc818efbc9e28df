// Keeps the first failure of work that runs on another thread, until the launching thread asks for it.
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
