// All that shared code knows of a back end: memory, streams, events and kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/kernels.h"

namespace shardwise {

// The three tiers, from the fastest. A device allocates the first two. An address on the disk is an offset in a file.
enum class Space : uint8_t { device, host, disk };
constexpr size_t space_count = 3;
inline constexpr std::array all_spaces{Space::device, Space::host, Space::disk};

// `input` reads micro-batches and copies them to the device, and reads weights from the disk. On the general streams,
// those would queue behind the previous step's optimizer.
enum class Stream : uint8_t { compute, comm, to_device, to_host, host, input, from_disk, to_disk };
constexpr size_t stream_count = 8;

// Whether all of a stream's work runs on the host.
constexpr bool is_on_host(Stream stream) {
  return stream == Stream::host || stream == Stream::from_disk || stream == Stream::to_disk;
}

template <class Enum>
constexpr size_t index_of(Enum value) {
  return static_cast<size_t>(value);
}

struct Arena {
  std::shared_ptr<std::byte> memory{};
  int64_t bytes = 0;
  bool pinned = false;
};

// One thread launches. A failure in launched work is thrown by the next synchronize, if not sooner.
class Device {
 public:
  virtual ~Device() = default;

  virtual Arena allocate(Space space, int64_t bytes) = 0;

  // Puts the kernels that `work` calls behind all earlier work of the stream. `work` itself may run later, on
  // another thread.
  virtual void launch(Stream stream, std::function<void(Kernels&)> work) = 0;
  // The same for work that uses host memory itself, and so must not run before its turn. All work of a stream that
  // is_on_host() is of this kind.
  virtual void launch_on_host(Stream stream, std::function<void(Kernels&)> work) { launch(stream, std::move(work)); }

  // Events are small numbers. A wait binds to the latest record at the time of the call; with none it is a no-op.
  virtual void record(Stream stream, int event) = 0;
  virtual void wait(Stream stream, int event) = 0;
  virtual void synchronize(int event) = 0;
  virtual void synchronize() = 0;
  // Waits for one stream's work, and perhaps for more. On the CPU back end, any thread may call it and launch().
  virtual void finish(Stream /*stream*/) { synchronize(); }

  // Notes when the stream gets here. take_stamps() waits for all work, and returns the times in the order of the calls,
  // in seconds from an arbitrary origin.
  virtual void stamp(Stream stream) = 0;
  virtual std::vector<double> take_stamps() = 0;

  // The number of AdamW launches that have run so far.
  virtual int64_t optimizer_launches() const = 0;
};

}  // namespace shardwise
