// That ops write only what they declare, and so stay inside the arenas that the plan predicts. The arenas' bytes are
// compared around each op, so the check does not rest on placement, or on what a kernel believes its tensors to be.
#include <cstring>

#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

constexpr int64_t guard_bytes = 4096;  // after each arena

// Watches rank 0, whose ops it makes run one at a time.
class OverrunWatch {
 public:
  void attach(Programs& programs) {
    predicted_ = programs.forecast().memory;
    for (Program* program : {&programs.load, &programs.refresh, &programs.evaluate, &programs.train, &programs.save,
                             &programs.save_state}) {
      run_serially(*program);
      for (SpaceUse& space : program->placement.memory.spaces) space.arena_bytes += guard_bytes;
      const auto placement = std::make_shared<Placement>(program->placement);
      for (Op& op : program->plan.ops)
        op.call = [this, placement, watched = op](const Launch& launch) { run(watched, *placement, launch); };
    }
  }

  std::string faults;

 private:
  void run(const Op& op, const Placement& placement, const Launch& launch) {
    for (const std::vector<Region>& regions : {op.reads, op.writes}) {
      for (const Region& region : regions) {
        if (region.space != Space::disk)
          bases_[index_of(region.space)] = launch[region].data - placement.address(region);
      }
    }
    std::vector<std::span<const std::byte>> watched;
    for (const Space space : all_spaces) add_undeclared(watched, op, placement, space);
    before_.clear();
    for (const auto bytes : watched) before_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    op.call(launch);
    const char* before = before_.data();
    for (const auto bytes : watched) {
      if (std::memcmp(bytes.data(), before, bytes.size()) != 0) faults += op.name + "\n";
      before += bytes.size();
    }
  }

  // Adds the gaps that an op's writes leave in an arena, and the guard after it.
  void add_undeclared(std::vector<std::span<const std::byte>>& gaps, const Op& op, const Placement& placement,
                      Space space) const {
    const std::byte* base = bases_[index_of(space)];
    if (base == nullptr) return;  // as for the disk, which has no memory that a kernel could overrun
    const int64_t arena = predicted_[space].arena_bytes;
    std::vector<std::pair<int64_t, int64_t>> written;
    for (const Region& region : op.writes) {
      const int64_t address = placement.address(region);
      if (region.space == space && address < arena)
        written.emplace_back(address, std::min(arena, address + region.bytes()));
    }
    std::ranges::sort(written);
    int64_t next = 0;
    for (const auto& [begin, end] : written) {
      if (begin > next) gaps.emplace_back(base + next, base + begin);
      next = std::max(next, end);
    }
    gaps.emplace_back(base + next, base + arena + guard_bytes);
  }

  MemoryUse predicted_;
  std::array<std::byte*, space_count> bases_{};
  std::string before_;  // the watched bytes
};

std::string overruns_in(Trial trial, const std::function<void(Plan&)>& damage = [](Plan&) {}) {
  OverrunWatch watch;
  trial.tamper = [&](Programs& programs, const Job& own) {
    if (own.rank != 0) return;
    damage(programs.train.plan);
    watch.attach(programs);
  };
  trial.run();
  return watch.faults;
}

}  // namespace

TEST_CASE("no op writes a byte that it has not declared, or that lies beyond the predicted arenas") {
  const uint32_t seed = GENERATE(range(0, draws(18)));
  std::mt19937 random(seed);
  Trial trial = seed % 2 == 0 ? Trial(tiny_gpt2(0.1F, 2)) : Trial(tiny_llama(0.1F, 2));
  if (seed % 3 == 2) trial = Trial(tiny_hybrid(2), DeltaShape::chunk + 15);
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      seed % 3 == 0 ? DType::fp32 : DType::bf16;
  trial.samples = std::make_shared<TokenRows>(12, trial.strategy.batch.sequence_length, seed);
  trial.save_steps = 1;
  if (seed % 4 >= 2) trial.tune(draw_tuning(*trial.model, random));
  draw_strategy(trial, random);
  set_state_types(trial.strategy, random() % 3);
  INFO(trial.describe());
  CHECK(overruns_in(trial).empty());
}

TEST_CASE("a kernel that writes one byte too many is found") {
  const auto overrun = [](Plan& plan) {
    Op& op = *std::ranges::find(plan.ops, "backward block 0 #0", &Op::name);
    // It declares one byte less than before, and then changes that byte.
    Region& region = *std::ranges::find_if(
        op.writes, [&](const Region& written) { return plan.buffers[written.buffer].purpose == Purpose::workspace; });
    op.reads.push_back(region);
    op.call = [call = op.call, whole = region](const Launch& launch) {
      std::byte& last = launch[whole].data[whole.bytes() - 1];
      const std::byte before = last;
      call(launch);
      last = ~before;
    };
    region = {region.buffer, region.space, DType::byte, region.offset, region.bytes() - 1};
  };
  check_mentions(overruns_in(Trial(tiny_gpt2(0, 2)).on(1, 0, 12), overrun), {"backward block 0 #0"});
}

}  // namespace shardwise
