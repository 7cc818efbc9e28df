#include "launch/run/process_setup.h"

#include <cstdlib>

#include "launch/run/stop_signals.h"
#include "runtime/gpu.h"
#include "runtime/mpi/mpi_communicator.h"

namespace shardwise {

// By default CUDA has eight hardware queues, and streams that share a queue wait for each other. NCCL's streams come on
// top of our eight. The variable is set before MPI starts its threads.
std::unique_ptr<Communicator> start_ranks() {
  ::setenv(cuda_queues_variable, "32", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  return join_ranks();
}

void ignore_output_signals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

SignalKeeper::SignalKeeper() {
  for (size_t index = 0; index < numbers.size(); ++index) ::sigaction(numbers.at(index), nullptr, &handlers_.at(index));
}

SignalKeeper::~SignalKeeper() {
  for (size_t index = 0; index < numbers.size(); ++index) ::sigaction(numbers.at(index), &handlers_.at(index), nullptr);
  forget_stop_request();
}

}  // namespace shardwise
