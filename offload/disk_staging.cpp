#include "offload/disk_staging.h"

#include "runtime/error.h"

namespace shardwise {

DiskStaging::DiskStaging(Plan& plan, Stream reads, const Ring& ring) : plan_(plan), reads_(reads), slice_(ring.slice) {
  for (int slot = 0; slot < ring.slots; ++slot)
    slots_.push_back(plan.persistent_buffer(Space::host, Purpose::workspace, ring.widest, slice_));
}

Region DiskStaging::next(DType type, int64_t count) {
  expect(!slots_.empty(), "a job without a disk stages something for it");
  return {slots_[turn_++ % slots_.size()].buffer, Space::host, type, 0, count};
}

void DiskStaging::read(std::string name, const std::vector<DiskPair>& pairs) {
  if (pairs.empty()) return;
  Op op{.name = std::move(name), .stream = reads_, .on_host = true};
  for (const auto& [on_disk, on_host] : pairs) {
    op.reads.push_back(on_disk);
    op.writes.push_back(on_host);
    op.cost.disk.read += on_disk.bytes();
  }
  op.call = [pairs](const Launch& launch) {
    for (const auto& [on_disk, on_host] : pairs) launch.read(launch[on_host], on_disk);
  };
  plan_.add(std::move(op));
}

void DiskStaging::write(std::string name, const std::vector<DiskPair>& pairs) {
  if (pairs.empty()) return;
  Op op{.name = std::move(name), .stream = Stream::to_disk};
  for (const auto& [on_disk, on_host] : pairs) {
    op.reads.push_back(on_host);
    op.writes.push_back(on_disk);
    op.cost.disk.written += on_disk.bytes();
  }
  op.call = [pairs](const Launch& launch) {
    for (const auto& [on_disk, on_host] : pairs) launch.write(on_disk, launch[on_host]);
  };
  plan_.add(std::move(op));
}

void DiskStaging::copy(const std::string& name, const Region& to, const Region& from) {
  if (to.space != Space::disk && from.space != Space::disk) return shardwise::copy(plan_, name, to, from);
  if (to.space == Space::host) return read(name, {{from, to}});
  if (from.space == Space::host) return write(name, {{to, from}});
  for (int64_t first = 0; first < to.count; first += slice_) {
    const Region staged = next(to.type, std::min(slice_, to.count - first));
    copy(name, staged, from.slice(first, staged.count));
    copy(name, to.slice(first, staged.count), staged);
  }
}

}  // namespace shardwise
