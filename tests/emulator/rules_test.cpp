// Each rule of the emulator is broken on purpose, beside a right program that differs from it in nothing else.
#include <unistd.h>

#include <numeric>

#include "emulator/emulator.h"
#include "emulator/faulty_kernels.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/cuda/matmul.h"
#include "runtime/cuda/workspace.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise::cuda {
namespace {

constexpr size_t bytes = reversed_floats * sizeof(float);

struct Desk {
  Desk() {
    std::iota(host(), host() + reversed_floats, 0.0F);
    cudaMemcpyAsync(in(), host(), bytes, cudaMemcpyHostToDevice, first.get());
    cudaStreamSynchronize(first.get());
  }
  Desk(const Desk&) = delete;
  Desk& operator=(const Desk&) = delete;
  ~Desk() {
    for (const OwnedStream* stream : {&first, &second}) cudaStreamSynchronize(stream->get());
  }

  float* in() const { return reinterpret_cast<float*>(input.get()); }
  float* out() const { return reinterpret_cast<float*>(output.get()); }
  float* host() const { return reinterpret_cast<float*>(pinned.get()); }
  void fetch(const OwnedStream& stream) const {
    cudaMemcpyAsync(host(), out(), bytes, cudaMemcpyDeviceToHost, stream.get());
  }

  cudaError_t opened = cudaSetDevice(0);
  OwnedStream first = make_stream(false);
  OwnedStream second = make_stream(false);
  OwnedEvent event = make_event();
  DeviceMemory input = allocate_on_device(bytes);
  DeviceMemory output = allocate_on_device(bytes);
  PinnedMemory pinned = allocate_pinned(bytes);
};

std::string fault_of(const std::function<void(Desk&)>& work) {
  try {
    Desk desk;
    work(desk);
  } catch (const std::runtime_error&) {
    std::string fault = emulator::take_fault();
    REQUIRE_FALSE(fault.empty());
    return fault;
  }
  return emulator::take_fault();
}

// `work` is right if its flag is true.
void check_rule(const std::string& complaint, const std::function<void(Desk&, bool)>& work) {
  CHECK(fault_of([&](Desk& desk) { work(desk, true); }).empty());
  check_mentions(fault_of([&](Desk& desk) { work(desk, false); }), {complaint});
}

}  // namespace

TEST_CASE("a right kernel runs and its result arrives only when the host waits for it") {
  CHECK(fault_of([](Desk& desk) {
          reverse_vectors(desk.first.get(), desk.out(), desk.in());
          desk.fetch(desk.first);
          CHECK(std::isnan(desk.host()[1]));
          cudaStreamSynchronize(desk.first.get());
          CHECK(desk.host()[1] == 253);
          CHECK(desk.host()[511] == 259);
        }).empty());
}

TEST_CASE("mistakes in a kernel are caught") {
  for (const auto& entry : {std::pair{Mistake::missing_barrier, "no __syncthreads"},
                            {Mistake::barrier_in_a_branch, "do not all reach the same __syncthreads"},
                            {Mistake::past_the_end, "reads out of bounds"},
                            {Mistake::past_shared_memory, "out of bounds"},
                            {Mistake::misaligned_vector, "misaligned"},
                            {Mistake::misaligned_word, "misaligned"},
                            {Mistake::blocks_share_output, "same device memory"},
                            {Mistake::shuffle_in_a_branch, "do not all reach it"},
                            {Mistake::shuffle_from_exited_lane, "has left"},
                            {Mistake::too_much_shared_memory, "opted in"},
                            {Mistake::too_many_threads, "1025"}}) {
    check_mentions(fault_of([&](Desk& desk) { reverse_vectors(desk.first.get(), desk.out(), desk.in(), entry.first); }),
                   {"\"reverse\"", entry.second});
  }
  check_rule("neither in device memory", [](Desk& desk, bool right) {
    reverse_vectors(desk.first.get(), desk.out(), right ? desk.in() : desk.host());
  });
}

TEST_CASE("a removed wait is caught") {
  check_rule(R"("a copy" reads memory that "reverse" writes)", [](Desk& desk, bool right) {
    reverse_vectors(desk.first.get(), desk.out(), desk.in());
    cudaEventRecord(desk.event.get(), desk.first.get());
    if (right) cudaStreamWaitEvent(desk.second.get(), desk.event.get());
    desk.fetch(desk.second);
  });
  // A wait binds to the record before it, and a later one does not move it.
  check_rule(R"("a memset" writes memory that "reverse" reads)", [](Desk& desk, bool right) {
    if (!right) cudaStreamWaitEvent(desk.second.get(), desk.event.get());
    reverse_vectors(desk.first.get(), desk.out(), desk.in());
    cudaEventRecord(desk.event.get(), desk.first.get());
    if (right) cudaStreamWaitEvent(desk.second.get(), desk.event.get());
    cudaMemsetAsync(desk.in() + 77, 0, 4, desk.second.get());
  });
}

TEST_CASE("the host must wait before it reuses or frees memory") {
  check_rule("wrote the source", [](Desk& desk, bool right) {
    cudaMemcpyAsync(desk.in(), desk.host(), bytes, cudaMemcpyHostToDevice, desk.first.get());
    cudaStreamSynchronize((right ? desk.first : desk.second).get());
    desk.host()[9] = -1;
  });
  check_rule("wrote the destination", [](Desk& desk, bool right) {
    desk.fetch(desk.first);
    if (right) cudaStreamSynchronize(desk.first.get());
    desk.host()[9] = -1;
  });
  check_rule("freeing", [](Desk& desk, bool right) {
    reverse_vectors(desk.first.get(), desk.out(), desk.in());
    if (right) cudaStreamSynchronize(desk.first.get());
    desk.input.reset();
  });
}

TEST_CASE("wrong copies and streams are caught") {
  check_rule("pageable", [](Desk& desk, bool right) {
    const std::vector<float> pageable(reversed_floats);
    cudaMemcpyAsync(desk.in(), right ? desk.host() : pageable.data(), bytes, cudaMemcpyHostToDevice, desk.first.get());
  });
  check_rule("needs pinned", [](Desk& desk, bool right) {
    cudaMemcpyAsync(desk.out(), desk.in(), bytes, right ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice,
                    desk.first.get());
  });
  check_rule("overlap", [](Desk& desk, bool right) {
    cudaMemcpyAsync(desk.in() + 4, desk.in(), right ? 16 : 20, cudaMemcpyDeviceToDevice, desk.first.get());
  });
  check_rule("stream 0",
             [](Desk& desk, bool right) { cudaMemsetAsync(desk.in(), 0, 4, right ? desk.first.get() : nullptr); });
  check_rule("another GPU", [](Desk& desk, bool right) {
    cudaSetDevice(right ? 0 : 1);
    desk.fetch(desk.first);
  });
  check_rule("host function", [](Desk& desk, bool right) {
    const cudaHostFn_t asks = [](void* stream) { cudaStreamQuery(static_cast<cudaStream_t>(stream)); };
    cudaLaunchHostFunc(desk.first.get(), right ? [](void*) {} : asks, desk.first.get());
  });
}

TEST_CASE("device memory starts poisoned and host code cannot reach it") {
  const Desk desk;
  std::array<int, 2> pipe{};
  REQUIRE(::pipe(pipe.data()) == 0);
  CHECK(::write(pipe[1], desk.host(), 4) == 4);
  CHECK(::write(pipe[1], desk.in(), 4) == -1);
  for (const int end : pipe) ::close(end);
  desk.fetch(desk.first);
  cudaStreamSynchronize(desk.first.get());
  CHECK(std::isnan(desk.host()[0]));
}

TEST_CASE("tensor cores cut their sums off, by no more than the tests allow") {
  constexpr int64_t depth = 4096;
  const std::unique_ptr<Device> device = make_test_device(1);
  KernelHarness harness(*device, workspace_bytes({}));
  const Tensor factor = harness.random(DType::fp16, 1, depth);
  const Tensor square = harness.empty(DType::fp32, 1, 1);
  harness.run([&](Kernels& kernels) { kernels.matmul(square, factor, factor, {.transpose_b = true}); });
  const std::vector<double> terms = harness.values(factor);
  const double loss =
      1 - harness.values(square).front() / std::inner_product(terms.begin(), terms.end(), terms.begin(), 0.0);
  CHECK(loss > tolerance(DType::fp32));
  CHECK(loss < gpu_product_tolerance(DType::fp32, depth));
}

TEST_CASE("a wrong leading dimension is caught") {
  const auto multiply = [](Desk& desk, int64_t stride) {
    const DeviceMemory scratch = allocate_on_device(scratch_bytes);
    const Tensor factor{desk.input.get(), DType::fp32, 16, 16, stride};
    CublasMatmul().multiply({desk.first.get(), Tensor::dense(scratch.get(), DType::byte, 1, scratch_bytes)},
                            Tensor::dense(desk.out(), DType::fp32, 16, 16), factor, factor, {});
    cudaStreamSynchronize(desk.first.get());
  };
  check_rule("leading dimension of 15", [&](Desk& desk, bool right) { multiply(desk, right ? 16 : 15); });
  check_rule("out of bounds", [&](Desk& desk, bool right) { multiply(desk, right ? 33 : 34); });
}

}  // namespace shardwise::cuda
