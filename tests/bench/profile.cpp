// Usage: mpirun -np RANKS shardwise-profile STEPS CONFIG...
// Trains the config's model on the processor, from fresh weights, on made-up rows and with one thread a rank. Prints as
// JSON what each kind of kernel took on rank 0.
#include <chrono>
#include <cstdio>

#include "bench/timed_kernels.h"
#include "launch/commands/counting_rows.h"
#include "launch/spec/run_spec.h"
#include "runtime/mpi/mpi_communicator.h"
#include "sharding/engine.h"

namespace shardwise {
namespace {

void profile(int steps, const std::vector<std::string>& files) {
  const std::unique_ptr<Communicator> communicator = join_ranks();
  const Settings settings(files, {"device=cpu", "threads=1"});
  const auto spec =
      read_planned_run(settings, {Command::plan}, communicator->rank(), communicator->ranks(), /*cores=*/1);
  const Job& job = *spec->job;
  const int64_t vocabulary = spec->model.description.vocabulary;
  const CountingRows rows(job.batch_size(), job.strategy.batch.sequence_length, /*variety=*/1, vocabulary);

  Ledger ledger;
  const std::unique_ptr<Device> device = make_timed_device(ledger, vocabulary);
  Engine engine(job, compile(job), *device, *communicator);
  engine.load(fresh_weights(job.model, 1));
  ledger.take();
  communicator->all_gather_text("");
  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < steps; ++step) engine.train({rows, 0, rows.count()}, {.learning_rate = 1e-4});
  engine.finish();

  Json result = {{"seconds", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()}};
  for (const auto& [kind, spent] : ledger.take()) {
    result["kernels"][kind] = {{"seconds", spent.seconds}, {"flops", spent.flops}, {"bytes", spent.bytes}};
  }
  if (communicator->rank() == 0) std::puts(json_text(result).c_str());
}

}  // namespace
}  // namespace shardwise

int main(int count, char** arguments) {
  try {
    if (count < 3) throw std::runtime_error("give a number of steps and a config");
    shardwise::profile(std::stoi(arguments[1]), {arguments + 2, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
