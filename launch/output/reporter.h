// Passes a run's news to its Observer, on rank 0.
#pragma once

#include <memory>

#include "launch/observer.h"
#include "runtime/deferred_failure.h"

namespace shardwise {

class Reporter {
 public:
  Reporter(const Observer& observer, const Communicator& communicator)
      : observer_(observer),
        speaks_(communicator.rank() == 0),
        failure_(std::make_shared<DeferredFailure>(communicator.ranks())) {}

  // Calls a member of the observer, if it is set. An exception from it is held back in failure().
  template <class... Parameters, class... Arguments>
  void tell(std::function<void(Parameters...)> Observer::* callback, const Arguments&... arguments) const {
    if (speaks_ && observer_.*callback) failure_->attempt([&] { (observer_.*callback)(arguments...); });
  }
  void message(const std::string& text) const { tell(&Observer::on_message, text); }
  void warning(const std::string& text) const { tell(&Observer::on_warning, text); }
  void evaluating(int64_t done, int64_t samples) const {
    tell(&Observer::on_progress, WorkDone{WorkDone::Kind::evaluating, done, samples});
  }
  void end_of_work() const { tell(&Observer::on_progress, WorkDone{}); }

  const std::shared_ptr<DeferredFailure>& failure() const { return failure_; }

 private:
  const Observer& observer_;
  bool speaks_;
  std::shared_ptr<DeferredFailure> failure_;
};

}  // namespace shardwise
