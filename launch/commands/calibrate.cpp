// `shardwise calibrate`: measures the machine with all ranks at work at once, and writes its hardware file.
#include "launch/commands/calibrate.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>

#include "launch/commands/commands.h"
#include "launch/commands/counting_rows.h"
#include "launch/commands/diagnostics.h"
#include "models/families/gpt2.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/collectives/collectives.h"
#include "runtime/cpu/disk_file.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/engine.h"
#include "sharding/optimizer/adamw.h"

namespace shardwise {
namespace {

constexpr int64_t disk_transfer_bytes = 8 << 20;
constexpr int64_t measured_disk_bytes = 1 << 30;  // of a host
constexpr int timed_rounds = 7;                   // A figure is the median of these rounds.

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Bench {
 public:
  explicit Bench(const CalibratedRank& rank)
      : rank_(rank), device_(rank.back_end.device()), ranks_(rank.back_end.communicator()) {}

  // Bytes a second of AdamW, counted as its op's cost counts them.
  double update_rate(Space space) const {
    const int64_t count = rank_.hardware.gpu && space == Space::device ? 32 << 20 : 8 << 20;
    const Arena arena = device_.allocate(space, 4 * count * size_of(DType::fp32) + sizeof(GradientVerdict));
    const Tensor state = Tensor::dense(arena.memory.get(), DType::fp32, 4, count);
    const Stream stream = space == Space::host ? Stream::host : Stream::compute;
    device_.launch(stream,
                   [&](Kernels& kernels) { kernels.zero(Tensor::dense(state.data, DType::byte, 1, arena.bytes)); });
    return static_cast<double>(7 * count * size_of(DType::fp32)) / seconds(stream, 4, [&](Kernels& kernels) {
             kernels.adamw({state.row_range(0, 1), state.row_range(1, 1), state.row_range(2, 1), state.row_range(3, 1)},
                           {.epsilon = 1}, state.row<GradientVerdict>(4));
           });
  }

  // From a long and a short message, of which `send(to, from)` moves `multiple` times the size.
  template <class Send>
  Link link(Stream stream, Space source, int64_t multiple, const Send& send) const {
    const int64_t bytes = (64 << 20) / std::max<int64_t>(1, ranks_.ranks());
    const Arena to = device_.allocate(Space::device, bytes * ranks_.ranks());
    const Arena from = device_.allocate(source, bytes);
    const auto time_of = [&](int64_t size, int repeats) {
      return seconds(stream, repeats, [&](Kernels& kernels) {
        send(kernels, Tensor::dense(to.memory.get(), DType::byte, ranks_.ranks(), size),
             Tensor::dense(from.memory.get(), DType::byte, 1, size));
      });
    };
    return {static_cast<double>(multiple * bytes) / time_of(bytes, 4),
            time_of(256, 100) / static_cast<double>(multiple)};
  }

  // Of all of a host's ranks together. Each pass goes over the whole file, as a step does.
  Json disk_figures(Disk& disk) const {
    const Arena arena = device_.allocate(Space::host, disk_transfer_bytes);
    const std::span memory(arena.memory.get(), disk_transfer_bytes);
    // Some disks pass over zeros, or compress them.
    for (size_t index = 0; index < memory.size(); ++index) memory[index] = static_cast<std::byte>(scramble(index));
    const auto rate = [&](Stream stream) {
      const double each = seconds(stream, 1, [&](Kernels& /*kernels*/) {
        for (int64_t offset = 0; offset < disk.bytes(); offset += disk_transfer_bytes)
          stream == Stream::to_disk ? disk.write(offset, memory) : disk.read(offset, memory);
      });
      return static_cast<double>(disk.bytes() * std::ssize(ranks_.local_ranks())) / each;
    };
    return {{"disk_write_bandwidth", rate(Stream::to_disk)},
            {"disk_read_bandwidth", rate(Stream::from_disk)},
            {"disk_latency_s", seconds(Stream::from_disk, 20,
                                       [&](Kernels& /*kernels*/) { disk.read(0, memory.first(disk_page_bytes)); })}};
  }

  double op_latency() const {
    const Arena arena = device_.allocate(Space::device, 256);
    return seconds(Stream::compute, 1000,
                   [&](Kernels& kernels) { kernels.zero(Tensor::dense(arena.memory.get(), DType::byte, 1, 256)); });
  }

  // FLOPs a second of causal attention in rows of `length`, forward and backward.
  double attention_rate(DType type, int64_t length, bool tf32 = false) const {
    constexpr int64_t head_size = 64;
    const int64_t heads = rank_.hardware.gpu ? 32 : 4;
    const int64_t tokens = rank_.hardware.gpu ? 4096 : 1024;
    std::vector<int32_t> offsets;
    for (int64_t offset = 0; offset <= tokens; offset += length) offsets.push_back(static_cast<int32_t>(offset));
    const Attention attention{offsets, heads, 0.125F};
    const int64_t workspace_bytes =
        rank_.hardware.workspace_bytes({length, head_size, heads, tokens, type}, rank_.threads);
    KernelHarness harness(device_, 0);
    const Tensor workspace = harness.empty(DType::byte, 1, workspace_bytes);
    const Tensor qkv = harness.random(type, tokens, 3 * heads * head_size);
    const Tensor qkv_gradient = harness.empty(type, tokens, qkv.columns);
    const Tensor out = harness.empty(type, tokens, heads * head_size);
    const Tensor logsumexp = harness.empty(DType::fp32, tokens, heads);
    const auto flops = static_cast<double>(6 * out.elements() * (length + 1));
    return flops / seconds(Stream::compute, 2, [&](Kernels& kernels) {
             kernels.use_workspace(workspace);
             kernels.choose({.tf32 = tf32});
             kernels.attend(out, logsumexp, qkv, attention);
             kernels.attend_backward(qkv_gradient, out, out, logsumexp, qkv, attention);
           });
  }

  struct Passes {
    double seconds = 0;
    double matrix_flops = 0;
    double attention_flops = 0;
    double bytes = 0;
    double count = 0;
  };
  // Forward and backward through a small GPT-2, on each rank by itself, in micro-batches of each number of `rows`.
  // The sizes take turns, so that a drift in the machine's speed affects all of them equally.
  std::vector<Passes> passes(DType type, int64_t width, int64_t length, const std::vector<int64_t>& rows, int steps,
                             bool tf32 = false) const {
    const int64_t vocabulary = 8 * width;
    const Model model = make_gpt2({.vocabulary = vocabulary,
                                   .context = length,
                                   .width = width,
                                   .inner_width = 4 * width,
                                   .blocks = 2,
                                   .heads = width / 64});
    const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
    const CountingRows samples(std::ranges::max(rows), length, /*variety=*/1, vocabulary);
    std::deque<Job> jobs;
    std::deque<Engine> engines;
    for (const int64_t micro_batch : rows) {
      const Strategy strategy{.precision = {.type = type, .tf32 = tf32},
                              .batch = {.sequence_length = length, .micro_batch = micro_batch},
                              .recompute = {2, Recompute::activation},
                              .efficient_rows = rank_.hardware.efficient_rows()};
      const int64_t workspace = rank_.hardware.workspace_bytes(kernel_needs(model, strategy), rank_.threads);
      const Job& job = jobs.emplace_back(model, strategy, JobContext{make_adamw({.epsilon = 1}), 0, 1, workspace});
      engines.emplace_back(job, compile(job), device_, *alone).load(fresh_weights(model, 1, rank_.threads));
    }
    std::vector<Passes> all(rows.size());
    std::vector<std::vector<double>> times(rows.size());
    for (int step = 0; step <= steps; ++step) {
      for (size_t index = 0; index < rows.size(); ++index) {
        all[index] = timed_step(engines[index], {samples, 0, rows[index]});
        if (step > 0) times[index].push_back(slowest(all[index].seconds));
      }
    }
    for (size_t index = 0; index < rows.size(); ++index) all[index].seconds = median(times[index]);
    return all;
  }

 private:
  Passes timed_step(Engine& engine, const Batch& batch) const {
    ranks_.all_gather_text("");
    engine.train(batch, {.timed = true});
    const std::vector<Span> spans = engine.timeline();
    engine.finish();
    const Plan plan = engine.unrolled_step();
    Passes all;
    for (size_t index = 0; index < spans.size(); ++index) {
      const Cost& cost = plan.ops[index].cost;
      if (cost.flops == 0) continue;
      all.seconds += spans[index].end - spans[index].start;
      all.matrix_flops += cost.flops - cost.attention_flops;
      all.attention_flops += cost.attention_flops;
      all.bytes += static_cast<double>(cost.bytes);
      ++all.count;
    }
    return all;
  }

  // A step waits for its slowest rank.
  double slowest(double seconds) const {
    return static_cast<double>(all_reduce_max(ranks_, std::llround(seconds * 1e12))) / 1e12;
  }

  double seconds(Stream stream, int repeats, const std::function<void(Kernels&)>& work) const {
    std::vector<double> times;
    for (int round = 0; round < timed_rounds; ++round) {
      device_.synchronize();
      ranks_.all_gather_text("");
      const auto start = std::chrono::steady_clock::now();
      for (int repeat = 0; repeat < repeats; ++repeat) device_.launch(stream, work);
      device_.synchronize();
      times.push_back(
          slowest(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats));
    }
    return median(times);
  }

  const CalibratedRank& rank_;
  Device& device_;
  Communicator& ranks_;
};

// Between hosts the slower network hides the links within one, which are then taken to be as fast as a copy.
void measure_links(const Bench& bench, Communicator& ranks, Json& file) {
  const Link copy = bench.link(
      Stream::to_device, Space::host, 1,
      [](Kernels& kernels, const Tensor& to, const Tensor& from) { kernels.copy(to.row_range(0, 1), from); });
  file.update({{"host_link_bandwidth", copy.bytes_per_s},
               {"host_link_latency_s", copy.latency_s},
               {"interconnect_bandwidth", copy.bytes_per_s}});
  const Team all(ranks.hosts().in_order(ranks.ranks()), ranks.hosts(), ranks.rank());
  if (ranks.ranks() == 1 || all.host_count() > 1)
    file["_assumed"] =
        "interconnect_bandwidth is that of a copy. Calibrate with several ranks on one host to measure it.";
  if (ranks.ranks() == 1) return;
  const int64_t slots = all.host_count() == 1 ? all.gather.sent : all.gather.leaving_host;
  const Link sent = bench.link(
      Stream::comm, Space::device, slots,
      [&](Kernels& kernels, const Tensor& to, const Tensor& from) { all_gather(kernels, ranks, all, to, from); });
  if (all.host_count() == 1)
    return file.update({{"interconnect_bandwidth", sent.bytes_per_s}, {"interconnect_latency_s", sent.latency_s}});
  file.update({{"ranks_per_host", all.size_of_host(all.host)},
               {"network_bandwidth", sent.bytes_per_s},
               {"network_latency_s", sent.latency_s * static_cast<double>(slots)}});
}

// A rate that grows with a size, as full x size / (size + half_rate_size).
struct RisingRate {
  // Through two measurements.
  RisingRate(double small, double small_rate, double large, double large_rate) {
    const double ratio = std::clamp(large_rate / small_rate, 1.0, large / small / 2);
    half_rate_size = (ratio - 1) / (1 / small - ratio / large);
  }
  // The factor by which the rate at a size lies below the full one.
  double slowness(double size) const { return 1 + half_rate_size / size; }

  double half_rate_size;
};

// half_rate_rows and half_rate_length are measured in the type that training is likeliest to use.
void measure_arithmetic(const Bench& bench, const CalibratedRank& rank, double memory_rate, double sharers,
                        Json& file) {
  const Hardware& hardware = rank.hardware;
  constexpr double short_row = 64;
  constexpr double long_row = 1024;
  const DType usual = hardware.gpu ? DType::fp16 : DType::fp32;
  const RisingRate by_length(short_row, bench.attention_rate(usual, short_row), long_row,
                             bench.attention_rate(usual, long_row));
  file["half_rate_length"] = by_length.half_rate_size;

  const Bench::Passes tiny = bench.passes(DType::fp32, 64, 2, {1}, 21).front();
  const double latency = tiny.seconds / tiny.count;
  file["pass_latency_s"] = latency;

  const int64_t many = hardware.gpu ? 64 : 8;
  const int64_t length = hardware.gpu ? 128 : 64;
  std::optional<RisingRate> by_rows;
  const auto measure = [&](DType type, bool tf32) {
    if (type != DType::fp32 && type != rank.only_type.value_or(type)) return;
    const std::string name = tf32 ? "tf32" : std::string(name_of(type));
    const double attention = bench.attention_rate(type, long_row, tf32) * by_length.slowness(long_row);
    const auto matrix_rate = [&](const Bench::Passes& all) {
      const double others = all.count * latency + all.bytes / memory_rate +
                            all.attention_flops / attention * by_length.slowness(static_cast<double>(length));
      return all.matrix_flops / std::max(all.seconds - others, all.seconds / 4);
    };
    const int64_t width = hardware.gpu ? 2048 : 512;
    // The ratio of two rates magnifies their noise, so the first type takes more steps.
    const std::vector<Bench::Passes> timed =
        by_rows ? bench.passes(type, width, length, {many}, timed_rounds, tf32)
                : bench.passes(type, width, length, {many, 1}, 2 * timed_rounds + 1, tf32);
    const auto rows = static_cast<double>(many * length);
    if (!by_rows) by_rows.emplace(length, matrix_rate(timed.back()), rows, matrix_rate(timed.front()));
    file["half_rate_rows"] = by_rows->half_rate_size;
    file["matrix_flops"][name] = sharers * matrix_rate(timed.front()) * by_rows->slowness(rows);
    file["attention_flops"][name] = sharers * attention;
  };
  measure(usual, /*tf32=*/false);
  measure(hardware.gpu ? DType::fp32 : DType::fp16, /*tf32=*/false);
  if (!hardware.gpu || hardware.bf16_matmul) measure(DType::bf16, /*tf32=*/false);
  if (hardware.has_tf32()) measure(DType::fp32, /*tf32=*/true);
}

}  // namespace

Json calibrate(const CalibratedRank& rank) {
  const Hardware& hardware = rank.hardware;
  Communicator& communicator = rank.back_end.communicator();
  const Bench bench(rank);
  // A CPU's figures are those of a whole host.
  const auto local = static_cast<double>(communicator.local_ranks().size());
  const double sharers = hardware.gpu ? 1 : local;
  const double memory_rate = bench.update_rate(Space::device);
  Json file = {{"name", hardware.describe() + ", as calibrated"},
               {"_source",
                fmt::format("Measured by shardwise {} on {} x {}. The rates are what its own work reached.",
                            SHARDWISE_VERSION, counted(communicator.ranks(), "rank"), counted(rank.threads, "thread"))},
               {"device", hardware.gpu ? "cuda" : "cpu"},
               {"cores", std::min<int64_t>(rank.threads * std::ssize(communicator.local_ranks()), rank.host_cores)},
               {"memory_bandwidth", memory_rate * sharers},
               {"host_memory_bandwidth", bench.update_rate(Space::host) * local},
               {"op_latency_s", bench.op_latency()}};
  if (const std::optional<int64_t> free = rank.back_end.free_gpu_bytes()) {
    file.update({{"memory_bytes", hardware.gpu.value_or(Gpu{}).bytes},
                 {"reserved_bytes", hardware.gpu.value_or(Gpu{}).bytes - *free + gpu_reserve_bytes}});
  }
  if (const std::optional<FreeMemory> free = free_memory()) file["host_memory_bytes"] = free->bytes;
  measure_links(bench, communicator, file);
  if (rank.disk != nullptr) file.update(bench.disk_figures(*rank.disk));
  measure_arithmetic(bench, rank, memory_rate, sharers, file);
  return file;
}

void calibrate_command(const CalibrateOptions& options, Communicator& communicator, Console& console) {
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) check_json_output("--output", options.output, "matrix_flops");
  });
  const Diagnostics diagnostics(options.assignments, "calibrate", communicator);
  const std::unique_ptr<DiskFile> disk = compute_together(communicator, [&] {
    const int64_t bytes = round_up(measured_disk_bytes / std::ssize(communicator.local_ranks()), disk_transfer_bytes);
    return options.nvme_path.empty() ? nullptr : std::make_unique<DiskFile>(options.nvme_path, bytes);
  });
  if (disk && !disk->warning().empty()) console.warning(disk->warning());
  const Hardware& hardware = diagnostics.hardware;
  console.line(fmt::format("Measuring {} with {} x {}.", hardware.describe(), counted(communicator.ranks(), "rank"),
                           counted(diagnostics.threads, "thread")));
  if (!hardware.warning.empty()) console.warning(hardware.warning);
  const Json file =
      calibrate({hardware, diagnostics.back_end, diagnostics.threads, diagnostics.cores.host_cores, disk.get()});
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) write_json(options.output, file);
  });
  console.line(fmt::format("{}\nWrote {}, for `shardwise plan --hardware` or the key `hardware`.",
                           json_text(file, /*indent=*/2), options.output));
}

}  // namespace shardwise
