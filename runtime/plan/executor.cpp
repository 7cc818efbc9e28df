#include "runtime/plan/executor.h"

#include <algorithm>

#include "runtime/error.h"

namespace shardwise {
namespace {

// What all ops of one run share.
struct Run {
  const Placement& placement;
  const std::array<Arena, space_count>& arenas;
  Disk* disk;
  Communicator& communicator;
  std::any arguments;
};

class PlacedLaunch final : public Launch {
 public:
  PlacedLaunch(const Run& run, const Op& op, Kernels& stream_kernels, int64_t its_lap)
      : Launch(stream_kernels, run.communicator, run.arguments, its_lap), run_(run), op_(op) {}

  Tensor operator[](const Region& region) const override {
    if (!region || region.count == 0) return {};
    std::byte* arena = run_.arenas[index_of(region.space)].memory.get();
    return Tensor::dense(arena + address_of(region, /*on_disk=*/false), region.type, 1, region.count);
  }
  void read(const Tensor& to, const Region& from) const override {
    run_.disk->read(address_of(from, /*on_disk=*/true), {to.data, static_cast<size_t>(from.bytes())});
  }
  void write(const Region& to, const Tensor& from) const override {
    run_.disk->write(address_of(to, /*on_disk=*/true), {from.data, static_cast<size_t>(to.bytes())});
  }

 private:
  int64_t address_of(const Region& region, bool on_disk) const {
    expect(on_disk == (region.space == Space::disk), "an op takes the disk for memory, or memory for the disk");
    const auto holds = [&](const Region& declared) { return declared.contains(region); };
    if (std::ranges::none_of(op_.reads, holds) && std::ranges::none_of(op_.writes, holds)) {
      throw std::logic_error(fmt::format("op \"{}\" uses memory that it did not declare", op_.name));
    }
    return run_.placement.address(region);
  }

  const Run& run_;
  const Op& op_;
};

}  // namespace

Program compile(Plan plan) {
  Placement placement = place(plan);
  Waits waits = derive_waits(plan, placement);
  return {std::move(plan), std::move(placement), std::move(waits)};
}

Executor::Executor(Device& device, Communicator& communicator, const MemoryUse& memory, Disk* disk)
    : device_(device),
      communicator_(communicator),
      disk_(disk),
      arenas_{device.allocate(Space::device, memory[Space::device].allocated_bytes()),
              device.allocate(Space::host, memory[Space::host].arena_bytes),
              Arena{.bytes = disk != nullptr ? disk->bytes() : 0}} {}

Executor::~Executor() {
  try {
    finish();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever wanted the outcome called finish()
  }
}

void Executor::switch_to(const Program& program) {
  finish();
  for (const Space space : all_spaces) {
    expect(program.placement.memory[space].allocated_bytes() <= arena(space).bytes, "a program outgrows its arena");
  }
  current_ = &program;
  awaited_.assign(program.plan.ops.size(), false);
  for (const std::vector<int>& waits : program.waits) {
    for (const int op : waits) awaited_[op] = true;
  }
  if (program.plan.result_op >= 0) awaited_[program.plan.result_op] = true;
  if (program.plan.loop.laps > 1) awaited_[program.plan.loop.first_op] = true;
}

void Executor::run(const Program& program, std::any arguments, bool timed) {
  if (current_ != &program) switch_to(program);
  const auto run =
      std::make_shared<const Run>(Run{program.placement, arenas_, disk_, communicator_, std::move(arguments)});
  const Plan& plan = program.plan;
  plan.for_each_launch(plan.loop.laps, [&](int index, int64_t lap) {
    // A lap is launched once the one before has begun. That keeps the streams fed, and their queues short.
    if (lap > 0 && index == plan.loop.first_op) device_.synchronize(index);
    const Op& op = plan.ops[index];
    for (const int other : program.waits[index]) device_.wait(op.stream, other);
    if (timed) device_.stamp(op.stream);
    const auto work = [run, &op, lap](Kernels& kernels) { op.call(PlacedLaunch(*run, op, kernels, lap)); };
    op.on_host ? device_.launch_on_host(op.stream, work) : device_.launch(op.stream, work);
    if (timed) device_.stamp(op.stream);
    if (awaited_[index]) device_.record(op.stream, index);
  });
}

std::vector<Span> Executor::timeline() {
  const std::vector<double> stamps = device_.take_stamps();
  std::vector<Span> spans;
  for (size_t index = 0; index + 1 < stamps.size(); index += 2) spans.push_back({stamps[index], stamps[index + 1]});
  return spans;
}

std::byte* Executor::result() {
  expect(current_ != nullptr && current_->plan.result_op >= 0, "no program with a result has run");
  const Region& region = current_->plan.ops[current_->plan.result_op].writes.at(0);
  expect(region.space == Space::host && current_->plan.buffers[region.buffer].persistent,
         "a result must lie in a persistent buffer on the host");
  device_.synchronize(current_->plan.result_op);
  return arena(Space::host).memory.get() + current_->placement.address(region);
}

void Executor::finish() { device_.synchronize(); }

}  // namespace shardwise
