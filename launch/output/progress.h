// Shows a run's steps: a line every logging_steps, and on a terminal a bar below the lines.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "launch/observer.h"
#include "launch/output/console.h"
#include "runtime/io/file.h"

namespace shardwise {

class Progress {
 public:
  explicit Progress(Console& console) : console_(console) {}

  // Shows all that the library reports. It points to this object.
  Observer observer();

  void tokenizing(const Path& file, int64_t bytes_done, int64_t bytes);
  void finish() {
    console_.status("");
    drawn_ = {};
  }

 private:
  void step(const StepLog& log);
  void evaluating(int64_t done, int64_t samples);
  void evaluation(int64_t step, const Metrics& metrics);
  std::string position(int64_t step) const;
  // Whether so long has passed without output. It is never true on a terminal, which shows a bar instead.
  bool sign_of_life_due(std::chrono::seconds silence);
  void draw_bar(int64_t done, int64_t total, const std::string& text);
  void announce_total_time(const StepLog& log);
  std::string speed_and_time_left(int64_t step) const;

  Console& console_;
  int64_t steps_ = 0;
  int64_t logging_steps_ = 1;
  std::vector<double> first_seconds_;  // of the steps until the total time has been announced
  bool has_announced_ = false;
  // Sums in which older steps count less and less.
  double recent_steps_ = 0;
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
  std::chrono::steady_clock::time_point drawn_;
  std::chrono::steady_clock::time_point last_sign_of_life_ = std::chrono::steady_clock::now();
};

}  // namespace shardwise
