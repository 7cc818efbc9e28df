// `shardwise selftest`: checks the kernels, the collectives and short training runs on the chosen hardware against one
// CPU thread, and prints a table for a bug report.
#include <algorithm>
#include <bit>
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/commands/counting_rows.h"
#include "launch/commands/diagnostics.h"
#include "models/families/gpt2.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/numerics/random.h"
#include "sharding/optimizer/adamw.h"
#include "sharding/training/training.h"

namespace shardwise {
namespace {

// Every element says who sent it to whom, and where it lay.
std::vector<uint64_t> message(int from, int to, int64_t words) {
  std::vector<uint64_t> all(words);
  for (int64_t word = 0; word < words; ++word) all[word] = child_key(child_key(from, to), word);
  return all;
}

// The error is the share of messages that arrived changed.
std::vector<Finding> check_collectives(const BackEnd& back_end) {
  Communicator& communicator = back_end.communicator();
  const int rank = communicator.rank();
  const int ranks = communicator.ranks();
  Finding gather{"all-gather"};
  Finding exchange{"all-to-all"};
  // NCCL has other protocols for short messages than for long ones.
  for (const int64_t words : {int64_t{3}, int64_t{1 << 20} / ranks}) {
    KernelHarness harness(back_end.device(), 0);
    std::vector<uint64_t> outgoing;
    for (int peer = 0; peer < ranks; ++peer) std::ranges::copy(message(rank, peer, words), back_inserter(outgoing));
    const Tensor sent = harness.raw(DType::uint64, outgoing).reshaped(ranks, words);
    const Tensor gathered = harness.empty(DType::uint64, ranks, words);
    const Tensor received = harness.empty(DType::uint64, ranks, words);
    harness.run(
        [&](Kernels& /*kernels*/) {
          communicator.all_gather(gathered, sent.row_range(rank, 1));
          communicator.all_to_all(received, sent);
        },
        Stream::comm);
    for (int peer = 0; peer < ranks; ++peer) {
      const auto differs = [&](const Tensor& rows, int to) {
        return harness.download<uint64_t>(rows.row_range(peer, 1)) != message(peer, to, words) ? 0.5 / ranks : 0;
      };
      gather.error += differs(gathered, peer);
      if (peer != rank) exchange.error += differs(received, rank);
    }
  }
  return {gather, exchange};
}

constexpr Gpt2Config small_model{.vocabulary = 211,
                                 .context = 24,
                                 .width = 64,
                                 .inner_width = 136,
                                 .blocks = 3,
                                 .heads = 1,
                                 .attention_dropout = 0.1F,
                                 .residual_dropout = 0.1F,
                                 .initial_deviation = 0.1F};

// Each step's loss and gradient norm. The later ones depend on every update before them.
std::vector<double> short_run(const BackEnd& back_end, const Hardware& hardware, int threads, Strategy strategy,
                              int64_t batch_size) {
  constexpr int64_t steps = 3;
  Communicator& communicator = back_end.communicator();
  const Model model = make_gpt2(small_model);
  strategy.batch.sequence_length = small_model.context;
  strategy.batch.accumulation = batch_size / communicator.ranks();
  strategy.recompute = {Recompute::block, Recompute::norms, Recompute::none};
  const Job job(model, strategy,
                {make_adamw({.epsilon = 1e-5, .weight_decay = 0.1}), communicator.rank(), communicator.ranks(),
                 hardware.workspace_bytes(kernel_needs(model, strategy), threads), communicator.hosts()});
  const CountingRows samples(steps * batch_size, small_model.context, /*variety=*/5, small_model.vocabulary);
  Engine engine(job, compile(job), back_end.device(), communicator);
  engine.load(fresh_weights(model, 1));
  std::vector<double> figures;
  run_training_loop(engine, samples, nullptr, {.schedule = {.peak = 3e-3}}, {.on_step = [&](const StepReport& report) {
                      figures.insert(figures.end(), {report.outcome.loss, report.outcome.gradient_norm});
                    }});
  return figures;
}

class Findings {
 public:
  Findings(Communicator& communicator, Console& console) : communicator_(communicator), console_(console) {
    console_.line(fmt::format("\n{:<42} {:>9} {:>9}", "check", "error", "limit"));
  }

  // Every rank calls it, and the row is the worst rank's. Numbers from 0 up are in the order of their bits.
  void add(Finding finding) {
    const double own = std::isnan(finding.error) ? INFINITY : finding.error;
    finding.error = std::bit_cast<double>(all_reduce_max(communicator_, std::bit_cast<int64_t>(own)));
    const int64_t worst = all_reduce_max(communicator_, own == finding.error ? communicator_.rank() : 0);
    console_.line(fmt::format("{:<42} {:>9.1e} {:>9.1e}  {}", finding.name, finding.error, finding.limit,
                              finding.passed() ? "ok" : fmt::format("FAILED on rank {}", worst)));
    ++rows_;
    failures_ += finding.passed() ? 0 : 1;
  }

  void conclude() const {
    if (failures_ == 0) return console_.line(fmt::format("\nAll {} checks passed.", rows_));
    throw SharedError(fmt::format("{} of {} checks failed. Do not train on this setup, and put the whole table into "
                                  "a bug report.",
                                  failures_, rows_),
                      /*bad_input=*/false);
  }

 private:
  Communicator& communicator_;
  Console& console_;
  int rows_ = 0;
  int failures_ = 0;
};

void check_training(Findings& table, const BackEnd& back_end, const Hardware& hardware, int threads, DType type) {
  const int64_t batch_size = 2 * back_end.communicator().ranks();
  const Hardware cpu{.cpu = hardware.cpu};
  const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
  const std::vector<double> expected = short_run({cpu, 1, *alone, {}}, cpu, 1, {}, batch_size);
  for (int stage = 0; stage <= 3; ++stage) {
    const Strategy strategy{.stage = stage,
                            .precision = {.type = type, .communication_type = type},
                            .batch = {.wave = 1 + stage % 2},
                            .offload = {.optimizer = true, .parameters = stage == 3, .activations = stage >= 2}};
    const std::vector<double> found = short_run(back_end, hardware, threads, strategy, batch_size);
    Finding finding{fmt::format("training at stage {} with offload, {}", stage, name_of(type)), 0,
                    type == DType::fp32 ? 1e-4 : 2e-2};
    for (size_t index = 0; index < found.size(); ++index) {
      finding.error = std::max(finding.error, scaled_error({&found[index], 1}, {&expected[index], 1}));
    }
    table.add(finding);
  }
}

}  // namespace

void selftest_command(const std::vector<std::string>& assignments, Communicator& communicator, Console& console) {
  const Diagnostics diagnostics(assignments, "selftest", communicator);
  const Hardware& hardware = diagnostics.hardware;
  const BackEnd& back_end = diagnostics.back_end;
  const int threads = diagnostics.threads;
  console.line(fmt::format("shardwise {}, {} x {}, {}{}", SHARDWISE_VERSION, counted(communicator.ranks(), "rank"),
                           counted(threads, "thread"), hardware.gpu ? hardware.module->versions() : "CPU back end",
                           hardware.reason.empty() ? "" : ", since " + hardware.reason));
  if (hardware.gpu) console.line(fmt::format("{} is {}", cuda_queues_variable, environment(cuda_queues_variable)));
  const std::vector<std::string> devices = communicator.all_gather_text(
      hardware.describe() + (back_end.locality().empty() ? "" : "; " + back_end.locality()));
  for (size_t rank = 0; rank < devices.size(); ++rank) console.line(fmt::format("rank {}: {}", rank, devices[rank]));
  if (!hardware.warning.empty()) console.warning(hardware.warning);

  Findings table(communicator, console);
  for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
    if (type == DType::bf16 && hardware.gpu && !hardware.bf16_matmul) continue;
    std::vector<Finding> findings;
    fail_together(communicator, [&] {
      findings = back_end.check_kernels(
          type, {{20, 64, 80, 128, 256}, hardware.has_tf32(), /*experts=*/true, /*delta_head_size=*/128});
    });
    for (const Finding& finding : findings) table.add(finding);
  }
  if (communicator.ranks() > 1) {
    for (const Finding& finding : check_collectives(back_end)) table.add(finding);
  }
  for (const DType type : {DType::fp32, hardware.bf16_matmul ? DType::bf16 : DType::fp16}) {
    check_training(table, back_end, hardware, threads, type);
  }
  table.conclude();
}

}  // namespace shardwise
