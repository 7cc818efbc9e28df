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

TEST_CASE("a new buffer waits for the memory of those that ended") {
  const std::vector<Span> spans = simulate(pipeline(1), unit_rates(true)).spans;
  CHECK(spans[1].start == spans[0].end);
  CHECK(spans[3].start == spans[2].end);  // the third copy, behind the first compute
}

TEST_CASE("collectives between hosts share the network") {
  Deployment on = unit_rates(true, 1, 4);
  on.machine.interconnect = {100, 1};
  CHECK(on.seconds_of(Stream::comm, {.bytes_sent = 300}) == 3 + 3);
  on.machine.ranks_per_host = 2;
  on.machine.network = {10, 2};
  CHECK(on.seconds_of(Stream::comm, {.bytes_sent = 300}) == 30 + 2);
  CHECK(on.seconds_of(Stream::comm, {.bytes = 1, .bytes_sent = 300}) == 2 * 20 + 2 + 1);
}

}  // namespace shardwise
