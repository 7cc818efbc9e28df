// The ops that read and write the disk, and the host buffers that they go through.
#pragma once

#include <string>
#include <vector>

#include "offload/transfer.h"

namespace shardwise {

// The same elements on the disk and on the host.
struct DiskPair {
  Region on_disk{};
  Region on_host{};
};

// A ring of slots, so that reads run ahead of a slice's use and writes behind it. The slots are persistent: if they
// shared memory with other buffers, the next step would wait for the last write of this one.
class DiskStaging {
 public:
  struct Ring {
    int slots = 0;      // none for a job that keeps nothing on the disk
    int64_t slice = 0;  // elements in a slot
    DType widest = DType::fp32;
  };

  // Its reads go on the stream `reads`.
  DiskStaging(Plan& plan, Stream reads, const Ring& ring);

  int64_t slice() const { return slice_; }
  Region next(DType type, int64_t count);

  // One op each, or none for no pairs.
  void read(std::string name, const std::vector<DiskPair>& pairs);
  void write(std::string name, const std::vector<DiskPair>& pairs);

  // Between any two spaces. Between the device and the disk it goes through the ring, a slice at a time.
  void copy(const std::string& name, const Region& to, const Region& from);

 private:
  Plan& plan_;
  Stream reads_;
  int64_t slice_;
  std::vector<Region> slots_;
  size_t turn_ = 0;
};

}  // namespace shardwise
