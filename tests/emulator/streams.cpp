#include "emulator/streams.h"

#include <cstring>
#include <list>
#include <utility>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/faults.h"
#include "emulator/machine.h"
#include "emulator/memory.h"

namespace shardwise::emulator {
namespace {

struct HostFunction {
  Operation operation;
  cudaHostFn_t function;
  void* argument;
  uint64_t serial;
};

// A copy that no host code has waited for. Its host side must stay as it was left: the source, or poison.
struct Transfer {
  Moment moment;
  bool to_host;
  std::byte* host;
  std::vector<std::byte> bytes;
  uint64_t serial;
};

struct Timeline {
  std::array<CUstream_st, most_streams> streams;
  Clock host;
  uint64_t launches = 0;
  Work work;
  std::list<HostFunction> host_functions;
  std::list<Transfer> transfers;
  Operation latest_host_function;
};

Timeline& timeline() {
  static Timeline all;
  return all;
}

thread_local bool in_host_function = false;

template <class Test>
void complete_transfers(const Test& is_due) {
  std::list<Transfer>& transfers = timeline().transfers;
  for (auto next = transfers.begin(); next != transfers.end();) {
    if (!is_due(*next)) {
      ++next;
      continue;
    }
    const Transfer transfer = std::move(*next);
    next = transfers.erase(next);
    const size_t size = transfer.bytes.size();
    if (transfer.to_host) {
      require(
          std::all_of(transfer.host, transfer.host + size, [](std::byte byte) { return byte == std::byte{poison}; }),
          "a race: the host wrote the destination of a copy that it had not waited for");
      std::memcpy(transfer.host, transfer.bytes.data(), size);
    } else {
      require(std::memcmp(transfer.host, transfer.bytes.data(), size) == 0,
              "a race: the host wrote the source of a copy that it had not waited for");
    }
  }
}

void run_host_functions(const Clock& clock) {
  std::list<HostFunction>& functions = timeline().host_functions;
  for (auto next = functions.begin(); next != functions.end() && fault_message() == nullptr;) {
    if (!clock.covers(next->operation)) {
      ++next;
      continue;
    }
    const HostFunction call = *next;
    next = functions.erase(next);
    complete_transfers([&](const Transfer& transfer) { return call.operation.after.covers(transfer.moment); });
    timeline().latest_host_function = call.operation;
    in_host_function = true;
    call.function(call.argument);
    in_host_function = false;
  }
}

}  // namespace

void check_caller() {
  require(!in_host_function, "a host function makes a CUDA call");
  require(current_gpu() >= 0, "a thread makes a CUDA call before cudaSetDevice");
}

cudaStream_t create_stream() {
  Timeline& all = timeline();
  // What a fault left undone must not reach the next test.
  if (std::ranges::all_of(all.streams, [](const CUstream_st& stream) { return stream.gpu < 0; })) {
    all.host_functions.clear();
    all.transfers.clear();
  }
  for (int number = 0; number < most_streams; ++number) {
    CUstream_st& stream = all.streams[number];
    if (stream.gpu >= 0) continue;
    stream.number = number;
    stream.gpu = current_gpu();
    return &stream;
  }
  throw Fault("it has no more streams");
}

CUstream_st& checked(cudaStream_t stream) {
  require(stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread,
          "stream 0 is used, which non-blocking streams do not wait for");
  require(stream->gpu == current_gpu(), "a stream is used that was destroyed, or that belongs to another GPU");
  stream->clock.join(timeline().host);
  return *stream;
}

void declare_host_access(const void* first, size_t bytes, bool writes) {
  try {
    touch(timeline().latest_host_function, writes ? Use::write : Use::read, Kind::pinned, first, bytes);
  } catch (const Fault& fault) {
    record(fault);
  }
}

Work take_work() { return std::exchange(timeline().work, {}); }
void count_bytes(size_t bytes) { timeline().work.bytes += static_cast<int64_t>(bytes); }
void count_tensor_core_product() { ++timeline().work.tensor_core_products; }
void count_product(int64_t m, int64_t n, int64_t k) { timeline().work.products.insert({m, n, k}); }
void count_kernel(const char* name, size_t shared_bytes) {
  KernelUse& use = timeline().work.kernels[name];
  use = {use.launches + 1, std::max(use.shared_bytes, shared_bytes)};
}

Operation enqueue(cudaStream_t stream, const char* name) {
  ++timeline().work.launches;
  Clock& clock = checked(stream).clock;
  const uint64_t time = ++clock.times[stream->number];
  return {{stream->number, time, name}, clock};
}

void enqueue_host_function(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  timeline().host_functions.push_back({enqueue(stream, "a host function"), function, argument, ++timeline().launches});
}

void enqueue_copy(cudaStream_t stream, void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool to_host = kind == cudaMemcpyDeviceToHost;
  const bool from_host = kind == cudaMemcpyHostToDevice;
  require(to_host || from_host || kind == cudaMemcpyDeviceToDevice, "a copy does not say in which direction it goes");
  const Operation operation = enqueue(stream, "a copy");
  count_bytes(2 * bytes);
  auto* target = static_cast<std::byte*>(to);
  auto* source = static_cast<std::byte*>(const_cast<void*>(from));
  if (to_host || from_host) run_host_functions(operation.after);
  touch(operation, Use::read, from_host ? Kind::pinned : Kind::device, source, bytes);
  touch(operation, Use::write, to_host ? Kind::pinned : Kind::device, target, bytes);
  require(target + bytes <= source || source + bytes <= target, "the two sides of a copy overlap");

  std::byte* host = to_host ? target : source;
  if (to_host || from_host) {
    // touch() has found these to come first.
    complete_transfers([&](const Transfer& other) {
      return (to_host || other.to_host) && other.host < host + bytes && host < other.host + other.bytes.size();
    });
  }
  const DeviceAccess access;
  if (to_host || from_host)
    timeline().transfers.push_back({operation, to_host, host, {source, source + bytes}, ++timeline().launches});
  to_host ? std::memset(target, poison, bytes) : std::memcpy(target, source, bytes);
}

void synchronize(const Clock& clock) {
  timeline().host.join(clock);
  // A later host function that has not waited for a copy must find its poison, so it runs before the copy arrives.
  Clock due = clock;
  for (const Transfer& transfer : timeline().transfers) {
    if (!transfer.to_host || !clock.covers(transfer.moment)) continue;
    for (const HostFunction& call : timeline().host_functions) {
      if (call.serial > transfer.serial && !call.operation.after.covers(transfer.moment))
        due.join(call.operation.after);
    }
  }
  run_host_functions(due);
  complete_transfers([&](const Transfer& transfer) { return clock.covers(transfer.moment); });
}

const Clock& host_clock() { return timeline().host; }

}  // namespace shardwise::emulator
