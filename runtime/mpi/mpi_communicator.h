// The communicator of a process, as its launcher set it up.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/communicator.h"

namespace shardwise {

// Whether mpirun or srun has started this process as a rank.
bool started_by_launcher();

// MPI under a launcher, else one rank. Refuses a launcher whose tasks MPI cannot see, since each of them would
// train alone. Once per process.
std::unique_ptr<Communicator> join_ranks();

// "Open MPI v4.1.4"
std::string mpi_version();

// MPI counts in `int`, so a long message goes in pieces.
struct MessagePiece {
  int64_t offset = 0;
  int bytes = 0;
};
std::vector<MessagePiece> message_pieces(int64_t bytes);

}  // namespace shardwise
