// The learning rate and the loss scale over time, against DeepSpeed's rules worked out by hand.
#include "sharding/training/learning_rate.h"
#include "sharding/training/loss_scale.h"
#include "support/catch.h"

namespace shardwise {
namespace {

std::vector<double> rates(const LearningRateSchedule& schedule, int updates) {
  std::vector<double> all;
  for (int update = 1; update <= updates; ++update) all.push_back(schedule.rate(update));
  return all;
}

// `steps` has an x for each overflow and a dot for each clean step. Gives the scale after each; 0 for the end.
std::vector<double> scales(const LossScaling& settings, std::string_view steps) {
  LossScaler scaler(settings);
  std::vector<double> all;
  for (const char step : steps) {
    if (step == '.') scaler.after_clean_step();
    all.push_back(step == '.' || scaler.after_overflow() ? scaler.scale() : 0);
  }
  return all;
}

}  // namespace

TEST_CASE("warm-up schedules") {
  using Shape = LearningRateSchedule::Shape;
  const auto check = [](const LearningRateSchedule& schedule, const std::vector<double>& expected) {
    CHECK(largest_difference(rates(schedule, static_cast<int>(expected.size())), expected) < 1e-12);
  };
  check({Shape::constant, 3}, {3, 3, 3});
  check({Shape::warmup, 5, 1, 1, 4, 0, true}, {1, 1, 2, 3, 4, 5, 5});
  check({Shape::warmup, 2, 0, 0, 4, 0, false}, {0, 0, 1, std::log2(3), 2, 2});
  check({Shape::warmup, 2, 0, 0, 0, 0, false}, {0, 0, 2, 2});
  check({Shape::warmup_decay, 5, 1, 1, 2, 6, true}, {1, 1, 3, 5, 4, 3, 2, 1, 1});
  check({Shape::warmup_cosine, 5, 3, 1, 2, 5, true}, {0, 3, 4, 4, 2, 1, 1});
}

TEST_CASE("dynamic loss scaling") {
  const LossScaling settings{.initial = 8, .dynamic = true, .window = 2, .hysteresis = 2, .minimum = 2};
  CHECK(scales(settings, ".....") == std::vector<double>{8, 8, 16, 16, 32});
  CHECK(scales(settings, "xxxx") == std::vector<double>{8, 4, 2, 0});
  CHECK(scales(settings, "x.x...xx") == std::vector<double>{8, 8, 4, 4, 4, 8, 8, 4});
  LossScaling forgiving = settings;
  forgiving.consecutive_hysteresis = true;
  CHECK(scales(forgiving, "x.x.xx") == std::vector<double>{8, 8, 8, 8, 8, 4});
  CHECK(scales({.initial = 8, .window = 1}, "xxx...") == std::vector<double>(6, 8));
}

}  // namespace shardwise
