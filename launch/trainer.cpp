#include "launch/trainer.h"

#include "launch/commands/command_line.h"

namespace shardwise {

Trainer::Trainer() = default;
Trainer::~Trainer() = default;

int Trainer::run(const Workload& workload, const std::vector<std::string>& arguments) {
  return run_command_line(arguments, &workload, communicator_);
}

}  // namespace shardwise
