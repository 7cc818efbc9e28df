#include "runtime/plan/executor.h"

#include <chrono>
#include <future>
#include <thread>

#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/workers.h"
#include "runtime/random_plan.h"
#include "support/catch.h"

namespace shardwise {
namespace {

std::vector<uint64_t> result_of_three_runs(Plan plan) {
  const Program program = compile(std::move(plan));
  const auto device = make_cpu_device(1);
  const auto communicator = make_single_rank_communicator();
  Executor executor(*device, *communicator, program.placement.memory);
  for (int run = 0; run < 3; ++run) executor.run(program, {});
  const auto* result = reinterpret_cast<const uint64_t*>(executor.result());
  return {result, result + 8};
}

}  // namespace

TEST_CASE("finishing one stream of the CPU does not wait for another") {
  const std::unique_ptr<Device> device = make_cpu_device(1);
  std::promise<void> released;
  bool has_run = false;
  device->launch(Stream::from_disk, [gate = released.get_future().share()](Kernels& /*kernels*/) { gate.wait(); });
  device->launch(Stream::host, [&](Kernels& /*kernels*/) { has_run = true; });
  device->finish(Stream::host);
  CHECK(has_run);
  released.set_value();
}

TEST_CASE("five streams with random delays compute what one stream does") {
  const uint32_t seed = GENERATE(range(0U, 12U));
  Plan serial = random_plan(seed, 80);
  Plan delayed = serial;
  std::mt19937 random(seed);
  for (Op& op : serial.ops) op.stream = Stream::compute;
  for (Op& op : delayed.ops) {
    op.call = [call = op.call, delay = std::chrono::microseconds(random() % 4 == 0 ? 400 : 0)](const Launch& launch) {
      std::this_thread::sleep_for(delay);
      call(launch);
    };
  }
  CHECK(result_of_three_runs(delayed) == result_of_three_runs(serial));
}

TEST_CASE("an op's failure reaches the launching thread") {
  Plan plan = random_plan(1, 40);
  SECTION("when it throws") {
    plan.ops[7].call = [](const Launch&) { throw std::logic_error("broken"); };
  }
  SECTION("when it touches memory that it did not declare") {
    plan.ops[7].call = [](const Launch& launch) { launch[Region{0, Space::host, DType::byte, 60, 8}]; };
  }
  CHECK_THROWS_AS(result_of_three_runs(plan), std::logic_error);
}

TEST_CASE("a kernel's tasks cover a range beyond 32 bits exactly") {
  constexpr int64_t length = (int64_t{1} << 31) + 8;
  std::atomic<int64_t> elements = 0;
  std::atomic<int64_t> index_sum = 0;
  std::atomic<int64_t> tasks = 0;
  Workers workers(3, tasks);
  workers.for_runs(Tensor::dense(nullptr, DType::fp32, 1, length), [&](int64_t, int64_t first, int64_t count) {
    elements += count;
    index_sum += first * count + count * (count - 1) / 2;
  });
  CHECK(elements == length);
  CHECK(index_sum == length / 2 * (length - 1));
}

}  // namespace shardwise
