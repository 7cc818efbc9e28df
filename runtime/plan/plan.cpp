#include "runtime/plan/plan.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "runtime/error.h"

namespace shardwise {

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

Traffic Plan::traffic() const {
  Traffic total;
  for (const Op& op : ops) {
    total.collectives += op.cost.network.sent > 0 ? 1 : 0;
    total.bytes_sent += op.cost.network.sent;
    total.bytes_leaving += op.cost.network.leaving;
  }
  return total;
}

int64_t Plan::bytes_leaving_host() const {
  int64_t bytes = 0;
  for (const Op& op : ops) bytes += op.cost.network.leaving_host;
  return bytes;
}

DiskTraffic Plan::disk_traffic() const {
  DiskTraffic total;
  for (const Op& op : ops) total = {total.read + op.cost.disk.read, total.written + op.cost.disk.written};
  return total;
}

uint64_t Plan::collective_hash() const {
  uint64_t hash = 0;
  for (const Op& op : ops) {
    // What a rank sends depends on its place among the hosts, but what it starts from does not.
    if (op.stream != Stream::comm || op.reads.empty()) continue;
    hash = XXH64(op.name.data(), op.name.size(), hash + op.reads.front().bytes());
  }
  return hash;
}

}  // namespace shardwise
