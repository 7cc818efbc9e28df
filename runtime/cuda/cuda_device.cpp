#include "runtime/cuda/cuda_device.h"

#include <array>
#include <deque>
#include <mutex>

#include "runtime/cuda/cuda_kernels.h"
#include "runtime/cuda/failure.h"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/nccl_communicator.h"

namespace shardwise::cuda {
namespace {

cudaMemcpyKind direction_of(Stream stream) {
  if (stream == Stream::to_device || stream == Stream::input) return cudaMemcpyHostToDevice;
  return stream == Stream::to_host ? cudaMemcpyDeviceToHost : cudaMemcpyDeviceToDevice;
}

// Host ops are host functions on a CUDA stream. So they wait and are waited for by events like any other op, and the
// launching thread never stands still for one. CUDA may run them one at a time, and the simulator assumes that it does.
class CudaDevice final : public GpuDevice {
 public:
  CudaDevice(const Gpu& gpu, std::unique_ptr<Device> host) : gpu_(gpu.index), host_(std::move(host)) {
    check(cudaSetDevice(gpu_), "opening the GPU");
    // A thread that waits must not spin on a core that the host's optimizer needs.
    check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "opening the GPU");
    for (size_t index = 0; index < stream_count; ++index) {
      const auto stream = static_cast<Stream>(index);
      // Every other rank waits for a collective, so its kernels go before those that compute.
      streams_[index] = make_stream(/*urgent=*/stream == Stream::comm);
      host_work_[index].device = this;
      host_work_[index].stream = stream;
      if (is_on_host(stream)) continue;
      kernels_[index] = make_kernels(handle(stream), direction_of(stream), optimizer_launches_);
    }
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override { drain(); }

  Arena allocate(Space space, int64_t bytes) override {
    if (bytes == 0) return {.pinned = true};
    if (space == Space::host) return {allocate_pinned(bytes), bytes, /*pinned=*/true};
    return {allocate_on_device(bytes), bytes};
  }

  void launch(Stream stream, std::function<void(Kernels&)> work) override {
    if (is_on_host(stream)) return launch_on_host(stream, std::move(work));
    explaining([&] { work(*kernels_[index_of(stream)]); });
  }
  void launch_on_host(Stream stream, std::function<void(Kernels&)> work) override {
    HostWork& waiting = host_work_[index_of(stream)];
    {
      const std::lock_guard lock(host_mutex_);
      waiting.queue.push_back(std::move(work));
    }
    explaining([&] { check(cudaLaunchHostFunc(handle(stream), run_host_work, &waiting), "launching a host op"); });
  }

  void record(Stream stream, int event) override {
    explaining([&] { check(cudaEventRecord(event_of(event), handle(stream)), "recording an event"); });
  }
  void wait(Stream stream, int event) override {
    explaining([&] { check(cudaStreamWaitEvent(handle(stream), event_of(event)), "waiting for an event"); });
  }
  void synchronize(int event) override { conclude(cudaEventSynchronize(event_of(event))); }
  void synchronize() override { conclude(drain()); }

  void stamp(Stream stream) override {
    explaining([&] {
      check(cudaEventRecord(stamps_.emplace_back(make_event(/*timed=*/true)).get(), handle(stream)), "noting the time");
    });
  }
  std::vector<double> take_stamps() override {
    synchronize();
    const std::vector<OwnedEvent> taken = std::exchange(stamps_, {});
    std::vector<double> seconds;
    for (const OwnedEvent& event : taken) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, taken.front().get(), event.get()), "reading the time");
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

  int64_t optimizer_launches() const override { return optimizer_launches_ + host_->optimizer_launches(); }

  int kernel_architecture() const override { return cuda::kernel_architecture(); }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return static_cast<int64_t>(free);
  }

  std::unique_ptr<Communicator> connect(Communicator& ranks, std::chrono::duration<double> timeout) override {
    return make_nccl_communicator(ranks, {gpu_, handle(Stream::comm), timeout});
  }

 private:
  // One stream's host ops that have yet to run.
  struct HostWork {
    CudaDevice* device = nullptr;
    Stream stream = Stream::host;
    std::deque<std::function<void(Kernels&)>> queue;
  };

  cudaStream_t handle(Stream stream) const { return streams_[index_of(stream)].get(); }

  cudaEvent_t event_of(int event) {
    if (event >= std::ssize(events_)) events_.resize(event + 1);
    if (!events_[event]) events_[event] = make_event();
    return events_[event].get();
  }

  cudaError_t drain() const {
    cudaError_t first = cudaSuccess;
    for (const OwnedStream& stream : streams_) {
      const cudaError_t status = cudaStreamSynchronize(stream.get());
      if (first == cudaSuccess) first = status;
    }
    return first;
  }

  // A failed host op leaves the kernels behind it with garbage. Their fault is not the cause.
  void conclude(cudaError_t status) const {
    failure_.rethrow();
    check(status, "work on the GPU");
  }
  template <class Call>
  void explaining(const Call& call) const {
    try {
      call();
    } catch (const std::exception&) {
      failure_.rethrow();
      throw;
    }
  }

  // On CUDA's own thread, where no CUDA call may be made.
  static void run_host_work(void* argument) {
    HostWork& waiting = *static_cast<HostWork*>(argument);
    CudaDevice& device = *waiting.device;
    try {
      std::unique_lock lock(device.host_mutex_);
      std::function<void(Kernels&)> work = std::move(waiting.queue.front());
      waiting.queue.pop_front();
      lock.unlock();
      device.host_->launch(waiting.stream, std::move(work));
      device.host_->finish(waiting.stream);
    } catch (...) {
      device.failure_.set(std::current_exception());
    }
  }

  int gpu_;
  std::unique_ptr<Device> host_;
  std::mutex host_mutex_;
  std::array<HostWork, stream_count> host_work_;
  Failure failure_;
  int64_t optimizer_launches_ = 0;
  std::array<OwnedStream, stream_count> streams_;
  std::array<std::unique_ptr<Kernels>, stream_count> kernels_;
  std::vector<OwnedEvent> events_;
  std::vector<OwnedEvent> stamps_;
};

}  // namespace

std::unique_ptr<GpuDevice> make_device(const Gpu& gpu, std::unique_ptr<Device> host) {
  return std::make_unique<CudaDevice>(gpu, std::move(host));
}

}  // namespace shardwise::cuda
