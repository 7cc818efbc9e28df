// A Disk in memory, which is quicker than a file for the many tiny transfers of a trial. It starts full of NaN.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "runtime/disk.h"
#include "runtime/error.h"

namespace shardwise {

class MemoryDisk final : public Disk {
 public:
  explicit MemoryDisk(int64_t bytes) : content_(bytes, std::byte{0xff}) {}

  int64_t bytes() const override { return std::ssize(content_); }
  void read(int64_t offset, std::span<std::byte> to) override {
    std::ranges::copy(range(offset, to.size()), to.begin());
    bytes_read += std::ssize(to);
  }
  void write(int64_t offset, std::span<const std::byte> from) override {
    std::ranges::copy(from, range(offset, from.size()).begin());
    bytes_written += std::ssize(from);
  }

  std::atomic<int64_t> bytes_read = 0;
  std::atomic<int64_t> bytes_written = 0;

 private:
  std::span<std::byte> range(size_t offset, size_t count) {
    expect(offset + count <= content_.size(), "a transfer reaches beyond the disk's end");
    return std::span(content_).subspan(offset, count);
  }

  std::vector<std::byte> content_;
};

}  // namespace shardwise
