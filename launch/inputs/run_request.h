// What a run is opened for. That decides how much of its model and its data is read.
#pragma once

#include <cstdint>
#include <string>

#include "launch/trainer.h"

namespace shardwise {

// In a `session`, a Python program brings a module and its batches, and takes each step itself.
enum class Command : uint8_t { train, eval, plan, bench, session };

// What the program that calls the library brings along. Both may be null.
struct Caller {
  const Workload* workload = nullptr;  // in place of the model and the data that configs name
  const Bridge* bridge = nullptr;      // to PyTorch
};

struct RunRequest {
  Command command = Command::train;
  Caller caller{};
  std::string hardware{};  // for `plan` and `bench`, in place of the key of that name
  bool plans_evaluation = false;
};

}  // namespace shardwise
