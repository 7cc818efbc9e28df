#include "runtime/plan/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/error.h"

namespace shardwise {
namespace {

// What an op needs: first time on a GPU, a link or a disk, and then time on `cores` of the host's cores.
struct Demand {
  // The seconds that are left of the current phase.
  double current() const { return idle_seconds > 0 ? idle_seconds : busy_seconds; }
  void pass(double seconds) { (idle_seconds > 0 ? idle_seconds : busy_seconds) = std::max(0.0, current() - seconds); }

  double idle_seconds = 0;
  double busy_seconds = 0;
  int cores = 0;
  bool waits_on_disk = false;
};

int ranks_on_host(const Deployment& on) { return std::min(on.ranks, on.machine.ranks_per_host); }

// A collective's two levels follow each other, and all ranks of a host share its network link.
Demand collective(const Machine& machine, const Volume& bytes) {
  const double within = static_cast<double>(bytes.sent - bytes.leaving) / machine.interconnect.bytes_per_s +
                        static_cast<double>(bytes.messages) * machine.interconnect.latency_s;
  const double across = bytes.leaving_host > 0 ? static_cast<double>(bytes.leaving_host) / machine.network.bytes_per_s +
                                                     machine.network.latency_s
                                               : 0;
  return machine.is_gpu ? Demand{within + across} : Demand{across, within, 1};
}

// On one core of a CPU.
double arithmetic_seconds(const Machine& machine, DType type, const Cost& cost) {
  const auto slowness = [](double half_rate_size, int64_t size) {
    return size > 0 ? 1 + half_rate_size / static_cast<double>(size) : 1;
  };
  const double matrix_rate = machine.flops_per_s.at(type);
  const auto own_rate = machine.attention_flops_per_s.find(type);
  const double attention_rate = own_rate != machine.attention_flops_per_s.end() ? own_rate->second : matrix_rate;
  return (cost.flops - cost.attention_flops) / matrix_rate * slowness(machine.half_rate_rows, cost.rows) +
         cost.attention_flops / attention_rate * slowness(machine.half_rate_length, cost.row_length);
}

Demand demand_of(const Deployment& on, Stream stream, const Cost& cost) {
  const Machine& machine = on.machine;
  const auto bytes = static_cast<double>(cost.bytes);
  if (cost.disk.read + cost.disk.written > 0) {
    const Link& disk = cost.disk.read > 0 ? machine.disk_reads : machine.disk_writes;
    const double of_all_ranks = static_cast<double>(cost.disk.read + cost.disk.written) * ranks_on_host(on);
    return {.idle_seconds = disk.latency_s + of_all_ranks / disk.bytes_per_s, .waits_on_disk = true};
  }
  if (stream == Stream::host)
    return {0, machine.op_latency_s + bytes / machine.core_bytes_per_s / on.threads, on.threads};
  Demand demand = cost.network.sent > 0 ? collective(machine, cost.network) : Demand{};
  const int cores = stream == Stream::compute && !machine.is_gpu ? on.threads : 1;
  double seconds = machine.host_link.latency_s + bytes / machine.host_link.bytes_per_s;
  if (stream == Stream::compute || stream == Stream::comm) {
    seconds = (cost.flops > 0 ? machine.pass_latency_s : machine.op_latency_s) +
              (arithmetic_seconds(machine, on.type, cost) + bytes / machine.memory_bytes_per_s) / cores;
  }
  (machine.is_gpu ? demand.idle_seconds : demand.busy_seconds) += seconds;
  demand.cores = machine.is_gpu ? 0 : cores;
  return demand;
}

// Two runs of a plan, as one list of tasks. Op i of the second run is task ops.size() + i.
class Runs {
 public:
  Runs(const Plan& plan, const Waits& waits)
      : plan_(plan), count_(static_cast<int>(plan.ops.size())), after_(2 * count_, none) {
    expect(plan.loop.laps == 1, "the simulator is given a plan with a loop");
    for (int task = 0; task < 2 * count_; ++task) {
      const int op = task % count_;
      for (const int other : waits[op]) require(task, task - op + other - (other > op ? count_ : 0));
      if (task >= count_) require(task, plan.result_op);  // the host reads it before it launches again
    }
  }

  void add_reuse() {
    std::vector<std::vector<int>> allocated(count_);
    std::vector<std::vector<int>> released(count_);
    for (int index = 0; index < std::ssize(plan_.buffers); ++index) {
      const Buffer& buffer = plan_.buffers[index];
      if (buffer.persistent || buffer.first_op < 0) continue;
      allocated[buffer.first_op].push_back(index);
      released[buffer.last_op].push_back(index);
    }
    std::vector<Latest> users(plan_.buffers.size(), none);
    std::array<Latest, space_count> freed{none, none, none};
    for (int task = 0; task < 2 * count_; ++task) {
      const Op& op = plan_.ops[task % count_];
      for (const int buffer : allocated[task % count_]) {
        for (const int other : freed[index_of(plan_.buffers[buffer].space)]) require(task, other);
      }
      for (const std::vector<Region>* regions : {&op.reads, &op.writes}) {
        for (const Region& region : *regions) users[region.buffer][index_of(op.stream)] = task;
      }
      for (const int buffer : released[task % count_]) {
        Latest& latest = freed[index_of(plan_.buffers[buffer].space)];
        std::ranges::transform(latest, users[buffer], latest.begin(), std::ranges::max);
      }
    }
  }

  Prediction play(const Deployment& on) const;

 private:
  using Latest = std::array<int, stream_count>;  // a task of each stream
  static constexpr Latest none{-1, -1, -1, -1, -1, -1, -1, -1};

  struct StreamQueue {
    std::vector<int> tasks;
    size_t next = 0;
    bool running = false;
    Demand left;
    double ready_since = INFINITY;  // of a host op that waits for its turn
  };

  size_t stream_of(int task) const { return index_of(plan_.ops[task % count_].stream); }
  bool can_start(const StreamQueue& queue, const Latest& finished) const {
    return !queue.running && queue.next < queue.tasks.size() &&
           std::ranges::equal(after_[queue.tasks[queue.next]], finished, std::less_equal{});
  }
  bool is_host_op(const StreamQueue& queue) const {
    const Op& op = plan_.ops[queue.tasks[queue.next] % count_];
    return op.on_host || is_on_host(op.stream);
  }
  // On a GPU, host ops are host functions, which CUDA may run one at a time. Returns the stream whose turn it is:
  // the stream that is running a host op, or else the stream that has waited longest.
  const StreamQueue* turn_on_host(std::array<StreamQueue, stream_count>& queues, const Latest& finished,
                                  double now) const {
    const StreamQueue* first = nullptr;
    for (StreamQueue& queue : queues) {
      if ((!queue.running && !can_start(queue, finished)) || !is_host_op(queue)) continue;
      queue.ready_since = queue.running ? -double{INFINITY} : std::min(queue.ready_since, now);
      if (first == nullptr || queue.ready_since < first->ready_since) first = &queue;
    }
    return first;
  }
  void start_ops(const Deployment& on, std::array<StreamQueue, stream_count>& queues, const Latest& finished,
                 double now, std::vector<Span>& spans) const {
    const StreamQueue* host_turn = on.machine.is_gpu ? turn_on_host(queues, finished, now) : nullptr;
    for (StreamQueue& queue : queues) {
      if (!can_start(queue, finished) || (host_turn != nullptr && &queue != host_turn && is_host_op(queue))) continue;
      const Op& op = plan_.ops[queue.tasks[queue.next] % count_];
      queue.running = true;
      queue.left = demand_of(on, op.stream, op.cost);
      spans[queue.tasks[queue.next]].start = now;
    }
  }
  void require(int task, int earlier) {
    if (earlier >= 0) after_[task][stream_of(earlier)] = std::max(after_[task][stream_of(earlier)], earlier);
  }

  const Plan& plan_;
  int count_;
  std::vector<Latest> after_;
};

// If the running ops want more cores than a rank has, they all slow down equally. Ops that share the disk do too.
Prediction Runs::play(const Deployment& on) const {
  const double cores = static_cast<double>(on.machine.cores) / ranks_on_host(on);
  std::array<StreamQueue, stream_count> queues;
  for (int task = 0; task < 2 * count_; ++task) queues[stream_of(task)].tasks.push_back(task);
  std::vector<Span> spans(2 * count_);
  Latest finished = none;
  double now = 0;
  for (int done = 0; done < 2 * count_; ++done) {
    double wanted = 0;
    double on_disk = 0;
    start_ops(on, queues, finished, now, spans);
    for (const StreamQueue& queue : queues) {
      if (queue.running && queue.left.idle_seconds == 0) wanted += queue.left.cores;
      if (queue.running && queue.left.waits_on_disk) ++on_disk;
    }
    const auto slowness = [&](const Demand& left) {
      return std::max(1.0, left.idle_seconds == 0 ? wanted / cores : (left.waits_on_disk ? on_disk : 1));
    };
    const auto until_change = [&](const StreamQueue& queue) {
      return queue.running ? queue.left.current() * slowness(queue.left) : double{INFINITY};
    };
    StreamQueue& first = *std::ranges::min_element(queues, {}, until_change);
    expect(first.running, "a plan's waits go round in a circle");
    const double elapsed = until_change(first);
    const bool ends = first.left.idle_seconds == 0 || first.left.busy_seconds == 0;
    now += elapsed;
    for (StreamQueue& queue : queues) queue.left.pass(elapsed / slowness(queue.left));
    if (!ends) {
      --done;
      continue;
    }
    const int task = first.tasks[first.next++];
    first.running = false;
    first.ready_since = INFINITY;
    finished[stream_of(task)] = task;
    spans[task].end = now;
  }
  return {spans[count_ + plan_.result_op].end - spans[plan_.result_op].end, {spans.begin() + count_, spans.end()}};
}

}  // namespace

double Deployment::seconds_of(Stream stream, const Cost& cost) const {
  const Demand demand = demand_of(*this, stream, cost);
  const double share = static_cast<double>(machine.cores) / ranks_on_host(*this);
  return demand.idle_seconds + demand.busy_seconds * std::max(1.0, demand.cores / share);
}

Prediction simulate(const Plan& plan, const Deployment& deployment) {
  Runs runs(plan, derive_waits_without_reuse(plan));
  runs.add_reuse();
  return runs.play(deployment);
}

Prediction simulate(const Plan& plan, const Waits& waits, const Deployment& deployment) {
  return Runs(plan, waits).play(deployment);
}

}  // namespace shardwise
