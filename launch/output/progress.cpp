#include "launch/output/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/io/text.h"
#include "runtime/tensor.h"

namespace shardwise {

Observer Progress::observer() {
  return {.on_message = std::bind_front(&Console::line, &console_),
          .on_warning = std::bind_front(&Console::warning, &console_),
          .on_progress =
              [this](const WorkDone& work) {
                if (work.kind == WorkDone::Kind::none) finish();
                if (work.kind == WorkDone::Kind::tokenizing) tokenizing(work.file, work.done, work.total);
                if (work.kind == WorkDone::Kind::evaluating) evaluating(work.done, work.total);
              },
          .on_start =
              [this](int64_t last_step, int64_t logging_steps) {
                steps_ = last_step;
                logging_steps_ = logging_steps;
                last_sign_of_life_ = std::chrono::steady_clock::now();
              },
          .on_step = std::bind_front(&Progress::step, this),
          .on_evaluation = std::bind_front(&Progress::evaluation, this),
          .on_checkpoint =
              [this](int64_t step, const std::string& folder) {
                console_.line(fmt::format("{}  saved as {}", position(step), folder));
              }};
}

void Progress::step(const StepLog& log) {
  constexpr double memory = 0.95;
  recent_steps_ = memory * recent_steps_ + 1;
  recent_seconds_ = memory * recent_seconds_ + log.seconds;
  recent_tokens_ = memory * recent_tokens_ + static_cast<double>(log.tokens);

  const std::string position = this->position(log.step);
  if (log.targets == 0) {
    console_.line(position + "  skipped: its samples have no targets");
  } else if (log.skipped) {
    const std::string scale = log.loss_scale == 1 ? "" : fmt::format(" at loss scale {}", log.loss_scale);
    console_.line(fmt::format("{}  skipped: the gradient is not finite{}", position, scale));
  } else if (log.step == 1 || log.step == steps_ || log.step % logging_steps_ == 0) {
    console_.line(fmt::format("{}  loss {:.4f}  norm {:.3f}  lr {:.2e}  {}", position, log.loss, log.gradient_norm,
                              log.learning_rate, speed_and_time_left(log.step)));
  }

  if (!has_announced_) announce_total_time(log);
  draw_bar(log.step, steps_, fmt::format("loss {:.4f}  {}", log.loss, speed_and_time_left(log.step)));
  last_sign_of_life_ = std::chrono::steady_clock::now();
}

void Progress::evaluating(int64_t done, int64_t samples) {
  draw_bar(done, samples, "samples evaluated");
  if (!sign_of_life_due(std::chrono::minutes(1))) return;
  console_.line(fmt::format("evaluated {} of {}", format_count(done), counted(samples, "sample")));
}

std::string Progress::position(int64_t step) const {
  return fmt::format("step {:>{}}/{}", step, std::to_string(steps_).size(), steps_);
}

void Progress::tokenizing(const Path& file, int64_t bytes_done, int64_t bytes) {
  draw_bar(bytes_done >> 20, divide_up(bytes, 1 << 20), "MiB tokenised");
  if (!sign_of_life_due(std::chrono::seconds(5))) return;
  console_.line(fmt::format("tokenised {} of {} of {}", format_bytes(bytes_done), format_bytes(bytes), file.string()));
}

// The first step is slower than the rest, so it counts only if there is little point in waiting for the third.
void Progress::announce_total_time(const StepLog& log) {
  constexpr double long_step = 60;
  first_seconds_.push_back(log.seconds);
  has_announced_ = first_seconds_.size() == 3 || log.seconds > long_step;
  if (!has_announced_ || log.step == steps_) return;
  const double each = first_seconds_.size() == 3 ? (first_seconds_[1] + first_seconds_[2]) / 2 : log.seconds;
  console_.line(fmt::format("At the measured {} a step, all {} steps take about {}, without saves and evaluations.",
                            format_seconds(each), format_count(steps_),
                            format_duration(each * static_cast<double>(steps_))));
}

void Progress::evaluation(int64_t step, const Metrics& metrics) {
  std::string line = fmt::format("{}  eval loss {:.4f}", position(step), metrics.front().second);
  for (const auto& [name, loss] : std::span(metrics).subspan(1)) line += fmt::format("  {} {:.4f}", name, loss);
  console_.line(line);
}

bool Progress::sign_of_life_due(std::chrono::seconds silence) {
  const auto now = std::chrono::steady_clock::now();
  if (console_.width() || now - last_sign_of_life_ < silence) return false;
  last_sign_of_life_ = now;
  return true;
}

void Progress::draw_bar(int64_t done, int64_t total, const std::string& text) {
  const auto now = std::chrono::steady_clock::now();
  const std::optional<int> width = console_.width();
  if (!width || now - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = now;
  // A line that reached the last column would wrap, and could no longer be redrawn.
  const std::string label = fmt::format(" {}/{}  {}", done, total, text).substr(0, *width - 1);
  const int64_t cells = std::min<int64_t>(*width - 1 - std::ssize(label), 40);
  std::string bar;
  for (int64_t cell = 0; cell < cells; ++cell) bar += cell < cells * done / total ? "█" : "░";
  console_.status(bar + label);
}

std::string Progress::speed_and_time_left(int64_t step) const {
  const std::string left = format_duration(recent_seconds_ / recent_steps_ * static_cast<double>(steps_ - step));
  return fmt::format("{} tokens/s  {} left", format_count(std::llround(recent_tokens_ / recent_seconds_)), left);
}

}  // namespace shardwise
