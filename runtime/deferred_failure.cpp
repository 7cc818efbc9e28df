#include "runtime/deferred_failure.h"

namespace shardwise {

bool DeferredFailure::attempt(const std::function<void()>& work) {
  if (has_failed_) return false;
  try {
    work();
    return true;
  } catch (const std::exception&) {
    if (!defers_) throw;
    const std::lock_guard lock(mutex_);
    if (!first_) first_ = std::current_exception();
    has_failed_ = true;
    return false;
  }
}

void DeferredFailure::rethrow() const {
  const std::lock_guard lock(mutex_);
  if (first_) std::rethrow_exception(first_);
}

void DeferredFailure::throw_together(Communicator& communicator) const {
  if (defers_) fail_together(communicator, [this] { rethrow(); });
}

}  // namespace shardwise
