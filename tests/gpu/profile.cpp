// Usage: gpu_profile SIDE CONFIG... [--set=KEY=VALUE]...
// Trains the config's model on the first GPU, on made-up rows, and prints each kind of kernel against its limit. The
// limits are measured first: a matrix multiplication with sides of SIDE, and a copy.
// Without arguments it prints the number of GPUs, the first one's MiB, the 16-bit type that all of them have, and the
// first one's compute capability.
#include <algorithm>
#include <cstdio>

#include "bench/timed_kernels.h"
#include "launch/commands/counting_rows.h"
#include "launch/spec/run_spec.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/cpu/cores.h"
#include "runtime/cuda/workspace.h"
#include "runtime/error.h"
#include "sharding/engine.h"

namespace shardwise {
namespace {

constexpr int timed_steps = 3;

const CudaModule& load_cuda() {
  const CudaSource cuda = installed_cuda();
  if (const std::string obstacle = cuda.obstacle(); !obstacle.empty()) throw std::runtime_error(obstacle);
  return cuda.load();
}

void describe_gpus() {
  const std::vector<Gpu> gpus = load_cuda().gpus();
  fmt::print("{} {} {} {}\n", gpus.size(), gpus.front().bytes >> 20,
             std::ranges::all_of(gpus, &Gpu::bf16_matmul) ? "bf16" : "fp16", gpus.front().capability);
}

struct Limits {
  double flops_per_s, bytes_per_s;
};

// On random numbers, since a GPU multiplies zeros faster.
Limits measure_limits(Device& device, DType type, int64_t side) {
  KernelHarness harness(device, cuda::workspace_bytes({}));
  const Tensor matrix = harness.random(type, side, side);
  const Tensor out = harness.empty(type, side, side);
  const auto best_seconds = [&](const std::function<void(Kernels&)>& work) {
    constexpr int rounds = 20;
    harness.run(work);
    for (int round = 0; round <= rounds; ++round) {
      device.launch(Stream::compute, work);
      device.stamp(Stream::compute);
    }
    const std::vector<double> stamps = device.take_stamps();
    double best = INFINITY;
    for (int round = 0; round < rounds; ++round) best = std::min(best, stamps[round + 1] - stamps[round]);
    return best;
  };
  return {2 * static_cast<double>(side * side * side) /
              best_seconds([&](Kernels& kernels) { kernels.matmul(out, matrix, matrix, {.transpose_b = true}); }),
          2 * static_cast<double>(out.bytes()) / best_seconds([&](Kernels& kernels) { kernels.copy(out, matrix); })};
}

void print_table(const std::map<std::string, Spent>& kinds, const Limits& limits) {
  std::vector<std::pair<std::string, Spent>> rows(kinds.begin(), kinds.end());
  std::ranges::sort(rows, {}, [](const auto& row) { return -row.second.seconds; });
  double all = 0;
  for (const auto& [kind, spent] : rows) all += spent.seconds;
  fmt::print("Limits: {:.4g} TFLOP/s and {:.4g} GB/s. The kernels take {:.4g} ms a step.\n", limits.flops_per_s / 1e12,
             limits.bytes_per_s / 1e9, 1e3 * all / timed_steps);
  fmt::print("| kernel | ms a step | of the step | of its limit |\n|---|---|---|---|\n");
  for (const auto& [kind, spent] : rows) {
    const double least = std::max(spent.flops / limits.flops_per_s, spent.bytes / limits.bytes_per_s);
    fmt::print("| {} | {:.2f} | {:.1f}% | {:.0f}% |\n", kind, 1e3 * spent.seconds / timed_steps,
               100 * spent.seconds / all, 100 * least / spent.seconds);
  }
}

void profile(int64_t side, std::span<char*> arguments) {
  Configs configs{.assignments = {"device=cuda"}};
  for (const std::string_view argument : arguments) {
    constexpr std::string_view set = "--set=";
    if (argument.starts_with(set)) {
      configs.assignments.emplace_back(argument.substr(set.size()));
    } else {
      configs.files.emplace_back(argument);
    }
  }
  const auto spec =
      read_planned_run({configs.files, configs.assignments}, {Command::plan}, /*rank=*/0, /*ranks=*/1, /*cores=*/1);
  const Job& job = *spec->job;
  const CudaModule& module = load_cuda();
  std::unique_ptr<Device> gpu = module.open(module.gpus().front(), make_cpu_device(1));
  const Limits limits = measure_limits(*gpu, job.strategy.precision.type, side);

  const int64_t vocabulary = spec->model.description.vocabulary;
  const CountingRows rows(job.batch_size(), job.strategy.batch.sequence_length, /*variety=*/1, vocabulary);
  Ledger ledger;
  const std::unique_ptr<Device> device = make_timed_gpu(std::move(gpu), ledger, vocabulary);
  const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
  Engine engine(job, compile(job), *device, *alone);
  engine.load(fresh_weights(job.model, 1, share_cores(*alone).threads));
  const auto train_for = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      const Outcome outcome = engine.train({rows, 0, rows.count()}, {.learning_rate = 1e-4});
      expect(!outcome.skipped, "a step was skipped, so AdamW did less work than it should");
    }
    engine.finish();
    return ledger.take();
  };
  train_for(1);  // loads the kernels, and chooses cuBLASLt's algorithms
  print_table(train_for(timed_steps), limits);
}

}  // namespace
}  // namespace shardwise

int main(int count, char** arguments) {
  try {
    count == 1 ? shardwise::describe_gpus()
               : shardwise::profile(std::stoi(arguments[1]), {arguments + 2, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
