#include "runtime/cpu/cpu_device.h"

#include <hwy/highway.h>
#include <oneapi/dnnl/dnnl.h>
#include <sys/mman.h>

#include <cerrno>
#include <chrono>
#include <deque>
#include <system_error>
#include <vector>

#include "runtime/cpu/cpu_kernels.h"
#include "runtime/cpu/streams.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, const InstructionSet& instructions) {
    for (size_t stream = 0; stream < stream_count; ++stream) {
      const bool computes = stream == index_of(Stream::compute) || stream == index_of(Stream::host);
      kernels_[stream] = make_cpu_kernels(computes ? threads : 1, counts_, instructions);
    }
  }

  Arena allocate(Space space, int64_t bytes) override {
    if (bytes == 0) return {.pinned = true};
    void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "cannot allocate " + format_bytes(bytes));
    }
    ::madvise(memory, bytes, MADV_HUGEPAGE);
    // Every page is taken now, so that a run which starts cannot run out of memory at its longest batch.
    constexpr int64_t page_bytes = 4096;
    for (int64_t offset = 0; offset < bytes; offset += page_bytes) static_cast<volatile char*>(memory)[offset] = 0;
    return {.memory = {static_cast<std::byte*>(memory), [bytes](std::byte* mapped) { ::munmap(mapped, bytes); }},
            .bytes = bytes,
            .pinned = space == Space::host && ::mlock(memory, bytes) == 0};
  }

  void launch(Stream stream, std::function<void(Kernels&)> work) override {
    streams_.push(stream, [&kernels = *kernels_[index_of(stream)], work = std::move(work)] { work(kernels); });
  }

  void record(Stream stream, int event) override { mark_of(event) = streams_.mark(stream); }
  void wait(Stream stream, int event) override { streams_.push_wait(stream, mark_of(event)); }
  void synchronize(int event) override { streams_.synchronize(mark_of(event)); }
  void synchronize() override { streams_.synchronize(); }
  void finish(Stream stream) override { streams_.synchronize(streams_.mark(stream)); }

  void stamp(Stream stream) override {
    streams_.push(stream, [&moment = stamps_.emplace_back()] {
      moment = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    });
  }
  std::vector<double> take_stamps() override {
    synchronize();
    const std::deque<double> taken = std::exchange(stamps_, {});
    return {taken.begin(), taken.end()};
  }

  int64_t optimizer_launches() const override { return counts_.optimizer_launches; }

 private:
  Streams::Mark& mark_of(int event) {
    if (event >= std::ssize(events_)) events_.resize(event + 1);
    return events_[event];
  }

  KernelCounts counts_;
  std::array<std::unique_ptr<Kernels>, stream_count> kernels_;
  std::vector<Streams::Mark> events_;
  std::deque<double> stamps_;
  Streams streams_;  // last, so that its threads end before the kernels do
};

}  // namespace

InstructionSet inspect_cpu() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    throw std::runtime_error("this CPU lacks AVX2, which shardwise needs.");
  }
  return instruction_set();
}

std::string cpu_library_versions() {
  const dnnl_version_t& products = *dnnl_version();
  return fmt::format("oneDNN {}.{}.{}, Highway {}.{}.{}", products.major, products.minor, products.patch, HWY_MAJOR,
                     HWY_MINOR, HWY_PATCH);
}

std::unique_ptr<Device> make_cpu_device(int threads) { return make_cpu_device(threads, inspect_cpu()); }

std::unique_ptr<Device> make_cpu_device(int threads, const InstructionSet& instructions) {
  return std::make_unique<CpuDevice>(threads, instructions);
}

}  // namespace shardwise
