// Small plans whose times can be worked out by hand.
#include "runtime/plan/simulator.h"

#include "support/catch.h"

namespace shardwise {
namespace {

// Every rate is 1, so an op's cost is its time.
Deployment unit_rates(bool gpu, int cores = 1, int ranks = 1) {
  return {{.is_gpu = gpu, .flops_per_s = {{DType::fp32, 1}}, .cores = cores}, DType::fp32, ranks};
}

// Three times: a copy of `copy` seconds into a new buffer, one ahead of 10 seconds of compute on it.
Plan pipeline(int64_t copy) {
  Plan plan;
  std::vector<Region> buffers;
  for (int turn = 0; turn <= 3; ++turn) {
    if (turn < 3) {
      buffers.push_back(plan.buffer(Space::device, Purpose::inputs, DType::byte, 8));
      plan.add({.stream = Stream::to_device, .writes = {buffers.back()}, .cost = {.bytes = copy}});
    }
    if (turn > 0) plan.add({.stream = Stream::compute, .reads = {buffers[turn - 1]}, .cost = {.flops = 10}});
  }
  plan.result_op = static_cast<int>(plan.ops.size()) - 1;
  return plan;
}

}  // namespace

TEST_CASE("copies hide behind compute where they have a core or need none") {
  CHECK(simulate(pipeline(4), unit_rates(true)).step_seconds == 4 + 3 * 10);
  CHECK(simulate(pipeline(25), unit_rates(true)).step_seconds == 3 * 25 + 10);
  CHECK(simulate(pipeline(4), unit_rates(false, 2)).step_seconds == 4 + 3 * 10);
  CHECK(simulate(pipeline(4), unit_rates(false, 1)).step_seconds == 3 * (4 + 10));
  CHECK(simulate(pipeline(4), unit_rates(false, 1, 4)).step_seconds == 4 * 3 * (4 + 10));
}

TEST_CASE("host ops overlap on a CPU, and take turns on a GPU") {
  Plan plan;
  const Region updated = plan.buffer(Space::host, Purpose::inputs, DType::byte, 8);
  const Region read = plan.buffer(Space::host, Purpose::inputs, DType::byte, 8);
  plan.add({.stream = Stream::host, .writes = {updated}, .cost = {.bytes = 5}});
  plan.add({.stream = Stream::from_disk, .writes = {read}, .cost = {.disk = {.read = 3}}});
  plan.add({.stream = Stream::compute, .reads = {updated, read}, .cost = {.flops = 10}});
  plan.result_op = 2;
  CHECK(simulate(plan, unit_rates(false)).step_seconds == 5 + 10);
  CHECK(simulate(plan, unit_rates(true)).step_seconds == 5 + 3 + 10);
}

TEST_CASE("a new buffer waits for the memory of those that ended") {
  const std::vector<Span> spans = simulate(pipeline(1), unit_rates(true)).spans;
  CHECK(spans[1].start == spans[0].end);
  CHECK(spans[3].start == spans[2].end);  // the third copy, behind the first compute
}

TEST_CASE("a collective pays for its messages, its bytes within the host, and those of the whole host to others") {
  Deployment on = unit_rates(true, 1, 4);
  on.machine.interconnect = {100, 1};
  on.machine.network = {10, 2};
  CHECK(on.seconds_of(Stream::comm, {.network = {.sent = 300, .messages = 3}}) == 3 + 3);
  CHECK(on.seconds_of(Stream::comm, {.network = {300, 100, 200, 2}}) == 2 + 2 + 20 + 2);
}

TEST_CASE("attention, few rows and short rows have rates of their own") {
  Deployment on = unit_rates(true);
  const Cost cost{.flops = 30, .attention_flops = 10, .rows = 8, .row_length = 4};
  CHECK(on.seconds_of(Stream::compute, cost) == 30);
  on.machine.attention_flops_per_s[DType::fp32] = 0.5;
  CHECK(on.seconds_of(Stream::compute, cost) == 20 + 20);
  on.machine.half_rate_rows = 8;
  on.machine.half_rate_length = 2;
  CHECK(on.seconds_of(Stream::compute, cost) == 40 + 30);
}

}  // namespace shardwise
