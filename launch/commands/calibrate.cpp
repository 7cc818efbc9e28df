// `shardwise calibrate`: measures the machine with all ranks at work at once, and writes its hardware file.
#include <algorithm>
#include <chrono>
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/commands/counting_rows.h"
#include "launch/commands/diagnostics.h"
#include "models/families/gpt2.h"
#include "runtime/cpu/disk_file.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/engine.h"

namespace shardwise {
namespace {

constexpr int64_t disk_transfer_bytes = 8 << 20;
constexpr int64_t measured_disk_bytes = 1 << 30;  // of a host

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Bench {
 public:
  explicit Bench(const Diagnostics& diagnostics)
      : diagnostics_(diagnostics),
        device_(diagnostics.back_end.device()),
        ranks_(diagnostics.back_end.communicator()) {}

  // Bytes a second of AdamW, counted as its op's cost counts them.
  double update_rate(Space space) const {
    const int64_t count = diagnostics_.hardware.gpu && space == Space::device ? 32 << 20 : 8 << 20;
    const Arena arena = device_.allocate(space, 4 * count * size_of(DType::fp32) + sizeof(StepResult));
    const Tensor state = Tensor::dense(arena.memory.get(), DType::fp32, 4, count);
    const Stream stream = space == Space::host ? Stream::host : Stream::compute;
    device_.launch(stream,
                   [&](Kernels& kernels) { kernels.zero(Tensor::dense(state.data, DType::byte, 1, arena.bytes)); });
    return static_cast<double>(7 * count * size_of(DType::fp32)) / seconds(stream, 4, [&](Kernels& kernels) {
             kernels.adamw({state.row_range(0, 1), state.row_range(1, 1), state.row_range(2, 1), state.row_range(3, 1)},
                           {.epsilon = 1}, state.row<StepResult>(4));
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

  struct Passes {
    double seconds = 0;
    Cost cost{};
    double count = 0;
  };
  // Forward and backward through a small GPT-2, on each rank by itself.
  Passes passes(DType type, int64_t width, int64_t length, int steps, bool tf32 = false) const {
    const int64_t vocabulary = 8 * width;
    const Model model = make_gpt2({.vocabulary = vocabulary,
                                   .context = length,
                                   .width = width,
                                   .inner_width = 4 * width,
                                   .blocks = 2,
                                   .heads = width / 64});
    const Strategy strategy{.type = type,
                            .tf32 = tf32,
                            .sequence_length = length,
                            .micro_batch = diagnostics_.hardware.gpu && length > 16 ? 8 : 1,
                            .recompute = {2, Recompute::activation},
                            .efficient_rows = diagnostics_.hardware.efficient_rows()};
    const Job job(model, strategy,
                  {Mode::train, 0, 1,
                   diagnostics_.hardware.workspace_bytes(kernel_needs(model, strategy), diagnostics_.threads)});
    const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
    const CountingRows rows(strategy.micro_batch, length, /*variety=*/1, vocabulary);
    Engine engine(job, compile(job), device_, *alone);
    engine.load(fresh_weights(model, 1));
    Passes all;
    std::vector<double> times;
    for (int step = 0; step <= steps; ++step) {
      ranks_.all_gather_text("");
      engine.train({rows, 0, rows.count()}, {.adam = {.epsilon = 1}, .timed = true});
      const std::vector<Span> spans = engine.timeline();
      all = {};
      for (size_t index = 0; index < spans.size(); ++index) {
        const Cost& cost = engine.training_ops().ops[index].cost;
        if (cost.flops == 0) continue;
        all = {all.seconds + spans[index].end - spans[index].start,
               {all.cost.flops + cost.flops, all.cost.bytes + cost.bytes},
               all.count + 1};
      }
      if (step > 0) times.push_back(slowest(all.seconds));
    }
    all.seconds = median(times);
    return all;
  }

 private:
  // A step waits for its slowest rank.
  double slowest(double seconds) const {
    return static_cast<double>(all_reduce_max(ranks_, std::llround(seconds * 1e12))) / 1e12;
  }

  double seconds(Stream stream, int repeats, const std::function<void(Kernels&)>& work) const {
    std::vector<double> times;
    for (int round = 0; round < 7; ++round) {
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

  const Diagnostics& diagnostics_;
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
  const auto local = std::ssize(ranks.local_ranks());
  if (ranks.ranks() == 1 || local < ranks.ranks())
    file["_assumed"] =
        "interconnect_bandwidth is that of a copy. Calibrate with several ranks on one host to measure it.";
  if (ranks.ranks() == 1) return;
  const Link sent =
      bench.link(Stream::comm, Space::device, ranks.ranks() - 1,
                 [&](Kernels& /*kernels*/, const Tensor& to, const Tensor& from) { ranks.all_gather(to, from); });
  if (local == ranks.ranks())
    return file.update({{"interconnect_bandwidth", sent.bytes_per_s}, {"interconnect_latency_s", sent.latency_s}});
  const double leaving =
      file["device"] == "cuda" ? 1 : static_cast<double>(local * (ranks.ranks() - local)) / (ranks.ranks() - 1);
  file.update({{"ranks_per_host", local},
               {"network_bandwidth", sent.bytes_per_s * leaving},
               {"network_latency_s", sent.latency_s * (ranks.ranks() - 1)}});
}

}  // namespace

void calibrate_command(const Request& request, Communicator& communicator, Console& console) {
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) check_json_output("--output", request.output, "matrix_flops");
  });
  const Diagnostics diagnostics(request, "calibrate", communicator);
  const std::unique_ptr<DiskFile> disk = compute_together(communicator, [&] {
    const int64_t bytes = round_up(measured_disk_bytes / std::ssize(communicator.local_ranks()), disk_transfer_bytes);
    return request.nvme_path.empty() ? nullptr : std::make_unique<DiskFile>(request.nvme_path, bytes);
  });
  if (disk && !disk->warning().empty()) console.warning(disk->warning());
  const Hardware& hardware = diagnostics.hardware;
  console.line(fmt::format("Measuring {} with {} x {}.", hardware.describe(), counted(communicator.ranks(), "rank"),
                           counted(diagnostics.threads, "thread")));
  if (!hardware.warning.empty()) console.warning(hardware.warning);
  const Bench bench(diagnostics);
  // A CPU's figures are those of a whole host.
  const auto local = static_cast<double>(communicator.local_ranks().size());
  const double sharers = hardware.gpu ? 1 : local;
  const double memory_rate = bench.update_rate(Space::device);
  Json file = {{"name", hardware.describe() + ", as calibrated"},
               {"_source", fmt::format("Measured by shardwise {} on {} x {}. The rates are what its own work reached.",
                                       SHARDWISE_VERSION, counted(communicator.ranks(), "rank"),
                                       counted(diagnostics.threads, "thread"))},
               {"device", hardware.gpu ? "cuda" : "cpu"},
               {"cores", std::min<int64_t>(diagnostics.threads * std::ssize(communicator.local_ranks()),
                                           diagnostics.cores.host_cores)},
               {"memory_bandwidth", memory_rate * sharers},
               {"host_memory_bandwidth", bench.update_rate(Space::host) * local},
               {"op_latency_s", bench.op_latency()}};
  if (const std::optional<int64_t> free = diagnostics.back_end.free_gpu_bytes()) {
    file.update({{"memory_bytes", hardware.gpu.value_or(Gpu{}).bytes},
                 {"reserved_bytes", hardware.gpu.value_or(Gpu{}).bytes - *free + gpu_reserve_bytes}});
  }
  if (const std::optional<FreeMemory> free = free_memory()) file["host_memory_bytes"] = free->bytes;
  measure_links(bench, diagnostics.back_end.communicator(), file);
  if (disk) file.update(bench.disk_figures(*disk));

  const Bench::Passes tiny = bench.passes(DType::fp32, 64, 2, 21);
  const double latency = tiny.seconds / tiny.count;
  file["pass_latency_s"] = latency;
  const auto matrix_flops = [&](DType type, bool tf32) {
    const Bench::Passes large =
        hardware.gpu ? bench.passes(type, 2048, 1024, 15, tf32) : bench.passes(type, 512, 512, 21);
    const double in_products =
        large.seconds - large.count * latency - static_cast<double>(large.cost.bytes) / memory_rate;
    return sharers * large.cost.flops / std::max(in_products, large.seconds / 4);
  };
  for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
    if (type == DType::bf16 && hardware.gpu && !hardware.bf16_matmul) continue;
    file["matrix_flops"][std::string(name_of(type))] = matrix_flops(type, /*tf32=*/false);
  }
  if (hardware.has_tf32()) file["matrix_flops"]["tf32"] = matrix_flops(DType::fp32, /*tf32=*/true);
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) write_json(request.output, file);
  });
  console.line(fmt::format("{}\nWrote {}, for `shardwise plan --hardware` or the key `hardware`.", file.dump(2),
                           request.output));
}

}  // namespace shardwise
