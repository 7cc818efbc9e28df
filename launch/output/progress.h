// Shows a run's steps: a line every logging_steps, and on a terminal a bar below the lines.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "launch/output/console.h"
#include "launch/output/metrics.h"
#include "runtime/io/file.h"
#include "sharding/training/training.h"

namespace shardwise {

class Progress {
 public:
  // Work other than training has no steps.
  explicit Progress(Console& console, int64_t steps = 0, int64_t logging_steps = 1)
      : console_(console), steps_(steps), logging_steps_(logging_steps) {}

  void step(const StepReport& report);
  // A long evaluation shows how far it is.
  void evaluating(int64_t done, int64_t samples);
  void evaluation(int64_t step, const Metrics& losses);
  void saved(int64_t step, const Path& checkpoint);
  void tokenizing(const Path& file, int64_t bytes_done, int64_t bytes);
  void finish() { console_.status(""); }

 private:
  std::string position(int64_t step) const;
  // Whether so long has passed without output. It is never true on a terminal, which shows a bar instead.
  bool sign_of_life_due(std::chrono::seconds silence);
  void draw_bar(int64_t done, int64_t total, const std::string& text);
  void announce_total_time(const StepReport& report);
  std::string speed_and_time_left(int64_t step) const;

  Console& console_;
  int64_t steps_;
  int64_t logging_steps_;
  std::vector<double> first_seconds_;  // of the steps until the total time has been announced
  bool has_announced_ = false;
  double recent_steps_ = 0;  // these three are sums in which older steps count less and less
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
  std::chrono::steady_clock::time_point drawn_;
  std::chrono::steady_clock::time_point last_sign_of_life_ = std::chrono::steady_clock::now();
};

}  // namespace shardwise
