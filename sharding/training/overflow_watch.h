// Moves the loss scale, and ends a run that only skips.
#pragma once

#include <cmath>

#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/training/training.h"

namespace shardwise {

class OverflowWatch {
 public:
  OverflowWatch(const TrainingSettings& settings, const TrainingState& start)
      : settings_(settings), scaler_(settings.loss_scaling, start.loss_scale), in_a_row_(start.skipped_in_a_row) {}

  double loss_scale() const { return scaler_.scale(); }

  void note_in(TrainingState& state) const {
    state.skipped_in_a_row = in_a_row_;
    state.loss_scale = scaler_.state();
  }

  void observe(int64_t step, const Outcome& outcome) {
    if (outcome.targets == 0) return;  // says nothing of the scale
    if (!outcome.skipped) {
      in_a_row_ = 0;
      return scaler_.after_clean_step();
    }
    if (!scaler_.after_overflow()) {
      give_up(step, fmt::format("even at the smallest loss scale, {} (fp16.min_loss_scale)", loss_scale()));
    }
    if (++in_a_row_ >= settings_.max_skipped_steps) {
      give_up(step, fmt::format("for {} in a row (max_skipped_steps)", counted(in_a_row_, "step")));
    }
  }

  // After the last step. A finite loss with a gradient that overflows now and then is no sign of divergence.
  void check_last_step(int64_t step, int64_t updates, const Outcome& outcome) const {
    if (updates == 0 && !settings_.loss_scaling.dynamic) return;  // check_end() says that better
    const bool loss_is_lost = outcome.targets > 0 && !std::isfinite(outcome.loss);
    if (in_a_row_ > 0 && (loss_is_lost || (in_a_row_ > 1 && !settings_.loss_scaling.dynamic)))
      give_up(step, fmt::format("in the last {}, so the run has diverged", counted(in_a_row_, "step")));
  }

  // A dynamic scale may rightly spend a short run on finding its level.
  void check_end(int64_t step, int64_t updates) const {
    if (updates == 0 && in_a_row_ > 0 && !settings_.loss_scaling.dynamic) give_up(step, "in any step");
  }

 private:
  [[noreturn]] static void give_up(int64_t step, const std::string& when) {
    throw SharedError(fmt::format("stopped at step {}: the gradient was not finite {}.\n"
                                  "Check the starting weights, lower the learning rate, or use bf16 or fp32.",
                                  step, when),
                      /*bad_input=*/false);
  }

  const TrainingSettings& settings_;
  LossScaler scaler_;
  int64_t in_a_row_;
};

}  // namespace shardwise
