// A step written down as data: buffers, and the ops that read and write them, in launch order.
// A plan says nothing of addresses or events; placement.h and waits.h derive those.
#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/collectives/team.h"
#include "runtime/communicator.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

namespace shardwise {

enum class Purpose : uint8_t { parameters, gradients, optimizer, activations, inputs, workspace, checkpoint };
constexpr size_t purpose_count = 7;
std::string_view name_of(Purpose purpose);
std::string_view name_of(Space space);

struct Buffer {
  Space space = Space::device;
  Purpose purpose = Purpose::workspace;
  int64_t bytes = 0;
  bool persistent = false;  // keeps its contents between runs and between plans
  int first_op = -1;        // A temporary buffer lives from first_op to last_op.
  int last_op = -1;
  int successor = -1;    // In a loop: the buffer that shares this address, and holds the value for the next lap.
  bool outside = false;  // A unit allocates it by itself. It is counted, but gets no address.
};

// A run of elements in a buffer.
struct Region {
  int buffer = -1;
  Space space = Space::device;
  DType type = DType::byte;
  int64_t offset = 0;  // in bytes
  int64_t count = 0;

  explicit operator bool() const { return buffer >= 0; }
  bool operator==(const Region&) const = default;
  int64_t bytes() const { return count * size_of(type); }
  Region slice(int64_t first, int64_t length) const {
    return {buffer, space, type, offset + first * size_of(type), length};
  }
  bool contains(const Region& other) const {
    return buffer == other.buffer && offset <= other.offset && other.offset + other.bytes() <= offset + bytes();
  }
};

// What an op's call gets: its kernels, the communicator, and the memory of its regions.
class Launch {
 public:
  Launch(Kernels& stream_kernels, Communicator& all_ranks, const std::any& arguments, int64_t its_lap)
      : kernels(stream_kernels), communicator(all_ranks), lap(its_lap), arguments_(arguments) {}
  virtual ~Launch() = default;

  // The region as one row, or no tensor for no region. It must lie within what the op declared.
  virtual Tensor operator[](const Region& region) const = 0;
  // A region on the disk has no memory, and is read and written whole.
  virtual void read(const Tensor& to, const Region& from) const = 0;
  virtual void write(const Region& to, const Tensor& from) const = 0;

  // What changes from one run of the plan to the next.
  template <class Arguments>
  const Arguments& arguments() const {
    return std::any_cast<const Arguments&>(arguments_);
  }

  Kernels& kernels;
  Communicator& communicator;
  int64_t lap;  // of the plan's loop, from 0. Ops before the loop see the first lap, and ops after it the last.

 private:
  const std::any& arguments_;
};

// A number that grows with each lap of the plan's loop, such as that of a micro-batch.
struct Counter {
  int64_t first = 0;
  int64_t per_lap = 0;

  int64_t at(const Launch& launch) const { return first + launch.lap * per_lap; }
};

struct DiskTraffic {
  int64_t read = 0;
  int64_t written = 0;
};

struct Cost {
  double flops = 0;
  int64_t bytes = 0;  // copied, or streamed through memory
  Volume network{};   // in bytes. An op that sends is one collective
  DiskTraffic disk{};
  double attention_flops = 0;  // among `flops`
  int64_t rows = 0;            // of its matrix multiplications. 0 means enough rows for the full rate.
  int64_t row_length = 0;      // of its attention. 0 means long enough for the full rate.
};

struct Op {
  std::string name{};
  Stream stream = Stream::compute;
  std::vector<Region> reads{};  // what is updated in place stands in both lists
  std::vector<Region> writes{};
  Cost cost{};
  std::function<void(const Launch&)> call{};
  bool on_host = false;  // the call uses host memory itself, though its stream is not the host's
};

// Ops that run several times in a row, so that a plan need not grow with the length of its step.
struct Loop {
  int first_op = 0;
  int end_op = 0;
  int64_t laps = 1;

  int64_t launches_of(int op) const { return first_op <= op && op < end_op ? laps : 1; }
};

struct Plan {
  std::vector<Buffer> buffers{};
  std::vector<Op> ops{};
  int result_op = -1;  // The launching thread may read what this op writes, without waiting for later ops.
  Loop loop{};

  Region buffer(Space space, Purpose purpose, DType type, int64_t count);
  // Plans that share persistent buffers declare them first and in the same order, which gives them the same offsets.
  Region persistent_buffer(Space space, Purpose purpose, DType type, int64_t count);
  // Counts device memory that the latest op allocates by itself. No op can reach it, and keep() extends its lifetime.
  Region outside_buffer(int64_t bytes);
  // The start of a buffer as `count` elements of `type`. The buffer grows to hold them.
  Region reuse(const Region& region, DType type, int64_t count);

  // Absent and empty regions are dropped from the op's lists.
  void add(Op op);
  // Extends a buffer's lifetime to the latest op. Use it while another stream is still working on the buffer: if the
  // memory were reused at once, its next user would have to wait for that stream.
  void keep(const Region& region);
  // Gives a finished plan its loop. A lap reads the previous lap's values from `taken`, and writes its own to `left`.
  // taken[i] and left[i] get the same address, so nothing is copied between laps.
  void repeat(const Loop& its_loop, std::span<const Region> taken, std::span<const Region> left);

  // Calls visit(op, lap) in the order of a run, as if the loop had `laps` laps.
  template <class Visit>
  void for_each_launch(int64_t laps, const Visit& visit) const {
    int64_t lap = 0;
    for (int op = 0; op < std::ssize(ops);) {
      visit(op++, lap);
      if (op != loop.end_op || lap + 1 == laps) continue;
      op = loop.first_op;
      ++lap;
    }
  }

  Traffic traffic() const;
  // Summed over all ranks of this rank's host.
  int64_t bytes_leaving_host() const;
  DiskTraffic disk_traffic() const;
  // Equal on ranks that will make the same collectives in the same order.
  uint64_t collective_hash() const;
};

}  // namespace shardwise
