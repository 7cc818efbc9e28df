#include "launch/commands/command_line.h"

int main(int count, char** arguments) {
  std::unique_ptr<shardwise::Communicator> communicator;
  return shardwise::run_command_line({arguments + 1, arguments + count}, {}, communicator);
}
