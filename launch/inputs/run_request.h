// What a run is opened for. That decides how much of its model and its data is read.
#pragma once

#include <cstdint>
#include <string>

#include "launch/trainer.h"

namespace shardwise {

enum class Command : uint8_t { train, eval, plan, bench };

struct RunRequest {
  Command command = Command::train;
  const Workload* workload = nullptr;  // of a program that brings its own model and samples
  std::string hardware{};              // for `plan` and `bench`, in place of the key of that name
  bool plans_evaluation = false;
};

}  // namespace shardwise
