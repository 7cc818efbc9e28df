// Placement and waits, against brute force.
#include "runtime/mpi/mpi_communicator.h"
#include "runtime/plan/executor.h"
#include "runtime/random_plan.h"
#include "support/catch.h"

namespace shardwise {
namespace {

bool overlap(int64_t begin, int64_t length, int64_t other_begin, int64_t other_length) {
  return begin < other_begin + other_length && other_begin < begin + length;
}

bool conflict(const Placement& placement, const Op& one, const Op& other) {
  const auto any = [&](const std::vector<Region>& these, const std::vector<Region>& those) {
    return std::ranges::any_of(these, [&](const Region& a) {
      return std::ranges::any_of(those, [&](const Region& b) {
        return a.space == b.space && overlap(placement.address(a), a.bytes(), placement.address(b), b.bytes());
      });
    });
  };
  return any(one.writes, other.writes) || any(one.writes, other.reads) || any(one.reads, other.writes);
}

// Whether, over two runs, every pair of conflicting ops is ordered by streams and waits.
bool orders_all_conflicts(const Program& program, const Waits& waits) {
  const std::vector<Op>& ops = program.plan.ops;
  std::vector<int> order;
  for (int run = 0; run < 2; ++run)
    program.plan.for_each_launch(program.plan.loop.laps, [&](int op, int64_t /*lap*/) { order.push_back(op); });
  std::vector<std::vector<bool>> after(order.size(), std::vector<bool>(order.size()));
  for (int later = 0; later < std::ssize(order); ++later) {
    std::vector<int> awaited = waits[order[later]];  // each in its latest launch alone
    for (int earlier = later - 1; earlier >= 0; --earlier) {
      const bool waited = std::erase(awaited, order[earlier]) > 0;
      if (waited || ops[order[earlier]].stream == ops[order[later]].stream) {
        after[later][earlier] = true;
        for (int third = 0; third < earlier; ++third)
          after[later][third] = after[later][third] || after[earlier][third];
      }
      if (!after[later][earlier] && conflict(program.placement, ops[order[earlier]], ops[order[later]])) return false;
    }
  }
  return true;
}

}  // namespace

TEST_CASE("buffers that live at the same time never share memory") {
  const Plan plan = random_plan(GENERATE(range(0U, 20U)), 300);
  const Placement placement = place(plan);
  int clashes = 0;
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const Buffer& one = plan.buffers[i];
    REQUIRE(placement.offsets[i] % alignment_bytes == 0);
    REQUIRE(placement.offsets[i] + one.bytes <= placement.memory[one.space].arena_bytes);
    for (size_t j = 0; j < i; ++j) {
      const Buffer& other = plan.buffers[j];
      const bool coexist = other.persistent || (one.first_op <= other.last_op && other.first_op <= one.last_op);
      if (coexist && one.space == other.space &&
          overlap(placement.offsets[i], one.bytes, placement.offsets[j], other.bytes))
        ++clashes;
    }
  }
  CHECK(clashes == 0);
}

TEST_CASE("dead memory is reused unless it is kept") {
  const bool kept = GENERATE(false, true);
  Plan plan;
  const Region first = plan.buffer(Space::device, Purpose::gradients, DType::fp32, 256);
  const Region second = plan.buffer(Space::device, Purpose::activations, DType::fp32, 128);
  plan.add({.writes = {first}});
  plan.add({.writes = {second}});
  if (kept) plan.keep(first);
  const SpaceUse use = place(plan).memory[Space::device];
  CHECK(use.arena_bytes == (kept ? 1536 : 1024));
  CHECK(use[Purpose::gradients] == 1024);
  CHECK(use[Purpose::activations] == 512);
}

TEST_CASE("the waits order every conflict and none of them is spare") {
  const Program program = compile(random_plan(GENERATE(range(0U, 8U)), 30));
  REQUIRE(orders_all_conflicts(program, program.waits));
  int removed = 0;
  for (size_t op = 0; op < program.waits.size(); ++op) {
    for (const int producer : program.waits[op]) {
      Waits fewer = program.waits;
      std::erase(fewer[op], producer);
      CHECK_FALSE(orders_all_conflicts(program, fewer));
      ++removed;
    }
  }
  CHECK(removed > 10);
}

TEST_CASE("the waits of a loop order every conflict in all its laps") {
  Plan plan = random_plan(GENERATE(range(0U, 12U)), 30);
  const Waits without_loop = compile(plan).waits;
  plan.loop = {8, 22, 5};
  const Program program = compile(std::move(plan));
  CHECK(orders_all_conflicts(program, program.waits));
  CHECK_FALSE(orders_all_conflicts(program, without_loop));
}

TEST_CASE("a lap leaves a value at the address where it found one, which is free in between") {
  Plan plan;
  const auto buffer = [&](int64_t bytes) { return plan.buffer(Space::device, Purpose::gradients, DType::byte, bytes); };
  const std::array taken{buffer(1024)};
  const std::array left{buffer(1024)};
  const Region small = buffer(256);
  const Region large = buffer(2048);
  plan.add({.writes = {taken[0]}});
  plan.add({.reads = {taken[0]}, .writes = {small}});
  plan.add({.reads = {small}, .writes = {large, small}});
  plan.add({.reads = {small}, .writes = {left[0]}});
  plan.add({.reads = {left[0]}});
  const Loop loop{1, 4, 3};
  CHECK_THROWS_AS(Plan(plan).repeat(loop, {}, {}), std::logic_error);

  plan.repeat(loop, taken, left);
  const Placement placement = place(plan);
  CHECK(placement.address(left[0]) == placement.address(taken[0]));
  CHECK(placement.memory[Space::device].arena_bytes == 2048 + 256);
}

TEST_CASE("a plan refuses an op that reads what nothing wrote or reaches outside a buffer") {
  Plan plan;
  const Region buffer = plan.buffer(Space::device, Purpose::workspace, DType::fp32, 8);
  CHECK_THROWS_AS(plan.add({.reads = {buffer}}), std::logic_error);
  CHECK_THROWS_AS(plan.add({.writes = {buffer.slice(4, 5)}}), std::logic_error);
}

TEST_CASE("offsets and message pieces are exact beyond 32 bits") {
  constexpr int64_t logits = int64_t{64} * 1024 * 50257;
  constexpr int64_t shard = (int64_t{1} << 31) + 8;
  Plan plan;
  const Region large = plan.buffer(Space::device, Purpose::activations, DType::fp32, logits);
  const Region small = plan.buffer(Space::device, Purpose::gradients, DType::fp32, shard);
  plan.add({.writes = {large, small}});
  const Placement placement = place(plan);
  CHECK(placement.address(small.slice(shard - 1, 1)) == 13'174'571'008 + 8'589'934'620);
  CHECK(placement.memory[Space::device].arena_bytes == 13'174'571'008 + 8'589'934'848);

  int64_t covered = 0;
  for (const MessagePiece& piece : message_pieces(small.bytes())) {
    REQUIRE(piece.offset == covered);
    REQUIRE(piece.bytes > 0);
    covered += piece.bytes;
  }
  CHECK(covered == 8'589'934'624);
}

}  // namespace shardwise
