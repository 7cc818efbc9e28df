// The ops that read and write the disk, and the host buffers that they go through.
#pragma once

#include <string>
#include <vector>

#include "offload/transfer.h"

namespace shardwise {

// A region on the disk, and the host region that it is read into or written from.
struct DiskPair {
  Region on_disk{};
  Region on_host{};
};

// A ring of host buffers, so that one slice is read and another written while a third is in use. The buffers are
// persistent: if they shared memory with other buffers, the next step would have to wait for this step's last write.
class DiskStaging {
 public:
  struct Ring {
    int slots = 0;      // 0 for a job that keeps nothing on the disk
    int64_t slice = 0;  // elements in a slot
    DType widest = DType::fp32;
  };

  // `reads` is the stream for reading from the disk.
  DiskStaging(Plan& plan, Stream reads, const Ring& ring);

  int64_t slice() const { return slice_; }
  // The next buffer of the ring.
  Region next(DType type, int64_t count);

  // Each call adds one op for all the pairs, unless there are none.
  void read(std::string name, const std::vector<DiskPair>& pairs);
  void write(std::string name, const std::vector<DiskPair>& pairs);

  // Copies between any two spaces. A copy between the device and the disk goes through the ring, a slice at a time.
  void copy(const std::string& name, const Region& to, const Region& from);

 private:
  Plan& plan_;
  Stream reads_;
  int64_t slice_;
  std::vector<Region> slots_;
  size_t turn_ = 0;
};

}  // namespace shardwise
