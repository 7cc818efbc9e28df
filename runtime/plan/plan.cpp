#include "runtime/plan/plan.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "runtime/error.h"

namespace shardwise {
namespace {

// Whether the loop reads a buffer that was written before the loop, and whose lifetime ends within it without a
// successor. Later laps would find other data at that address.
bool loses_a_value(const Plan& plan) {
  std::vector<bool> written(plan.buffers.size());
  for (int op = plan.loop.first_op; op < plan.loop.end_op; ++op) {
    for (const Region& region : plan.ops[op].reads) {
      const Buffer& buffer = plan.buffers[region.buffer];
      const bool lasts = buffer.persistent || buffer.successor >= 0 || buffer.last_op >= plan.loop.end_op;
      if (!lasts && !written[region.buffer]) return true;
    }
    for (const Region& region : plan.ops[op].writes) written[region.buffer] = true;
  }
  return false;
}

// Sums measure(op.cost) over all launches of a run.
template <class Measure>
int64_t sum_of_costs(const Plan& plan, const Measure& measure) {
  int64_t sum = 0;
  for (int op = 0; op < std::ssize(plan.ops); ++op) sum += plan.loop.launches_of(op) * measure(plan.ops[op].cost);
  return sum;
}

}  // namespace

std::string_view name_of(Purpose purpose) {
  constexpr std::array names{"parameters", "gradients", "optimizer", "activations",
                             "inputs",     "workspace", "checkpoint"};
  return names.at(index_of(purpose));
}

std::string_view name_of(Space space) { return std::array{"device", "host", "disk"}.at(index_of(space)); }

Region Plan::buffer(Space space, Purpose purpose, DType type, int64_t count) {
  buffers.push_back({.space = space, .purpose = purpose, .bytes = count * size_of(type)});
  return {static_cast<int>(buffers.size()) - 1, space, type, 0, count};
}

Region Plan::persistent_buffer(Space space, Purpose purpose, DType type, int64_t count) {
  const Region region = buffer(space, purpose, type, count);
  buffers.back().persistent = true;
  return region;
}

Region Plan::outside_buffer(int64_t bytes) {
  if (bytes == 0) return {};
  const Region region = buffer(Space::device, Purpose::activations, DType::byte, bytes);
  buffers.back().first_op = buffers.back().last_op = static_cast<int>(ops.size()) - 1;
  buffers.back().outside = true;
  return region;
}

Region Plan::reuse(const Region& region, DType type, int64_t count) {
  Buffer& reused = buffers.at(region.buffer);
  expect(!reused.persistent, "a persistent buffer cannot grow");
  reused.bytes = std::max(reused.bytes, count * size_of(type));
  return {region.buffer, region.space, type, 0, count};
}

void Plan::add(Op op) {
  const int index = static_cast<int>(ops.size());
  for (std::vector<Region>* regions : {&op.reads, &op.writes}) {
    std::erase_if(*regions, [](const Region& region) { return !region || region.count == 0; });
    for (const Region& region : *regions) {
      Buffer& used = buffers.at(region.buffer);
      expect(region.offset >= 0 && region.offset + region.bytes() <= used.bytes, "an op reaches outside a buffer");
      expect(regions == &op.writes || used.persistent || used.first_op >= 0, "an op reads a buffer that none wrote");
      if (used.first_op < 0) used.first_op = index;
      used.last_op = index;
    }
  }
  ops.push_back(std::move(op));
}

void Plan::keep(const Region& region) {
  if (region) buffers.at(region.buffer).last_op = static_cast<int>(ops.size()) - 1;
}

void Plan::repeat(const Loop& its_loop, std::span<const Region> taken, std::span<const Region> left) {
  loop = its_loop;
  expect(taken.size() == left.size(), "a lap leaves other values than it takes");
  for (size_t index = 0; index < taken.size(); ++index) {
    if (taken[index] == left[index]) continue;
    Buffer& earlier = buffers.at(taken[index].buffer);
    const Buffer& later = buffers.at(left[index].buffer);
    if (earlier.first_op < 0 || earlier.last_op < loop.first_op) continue;  // the loop has no use for it
    expect(earlier.space == later.space && earlier.bytes == later.bytes && earlier.last_op < later.first_op,
           "a buffer and its successor cannot share an address");
    earlier.successor = left[index].buffer;
  }
  expect(!loses_a_value(*this), "a loop takes a value that it does not leave for its next lap");
}

Traffic Plan::traffic() const {
  return {.collectives = sum_of_costs(*this, [](const Cost& cost) { return cost.network.sent > 0 ? 1 : 0; }),
          .bytes_sent = sum_of_costs(*this, [](const Cost& cost) { return cost.network.sent; }),
          .bytes_leaving = sum_of_costs(*this, [](const Cost& cost) { return cost.network.leaving; })};
}

int64_t Plan::bytes_leaving_host() const {
  return sum_of_costs(*this, [](const Cost& cost) { return cost.network.leaving_host; });
}

DiskTraffic Plan::disk_traffic() const {
  return {sum_of_costs(*this, [](const Cost& cost) { return cost.disk.read; }),
          sum_of_costs(*this, [](const Cost& cost) { return cost.disk.written; })};
}

uint64_t Plan::collective_hash() const {
  uint64_t hash = loop.laps;
  for (const Op& op : ops) {
    // Hash the size of the input. The bytes sent would differ between ranks, since they depend on the rank's host.
    if (op.stream != Stream::comm || op.reads.empty()) continue;
    hash = XXH64(op.name.data(), op.name.size(), hash + op.reads.front().bytes());
  }
  return hash;
}

}  // namespace shardwise
