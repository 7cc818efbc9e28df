// The disk tier's arena: bytes that a rank reads and writes by offset, and never maps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardwise {

// A transfer is fastest if its offset, its length and its memory are all multiples of this.
constexpr int64_t disk_page_bytes = 4096;

// Reads may run beside each other and beside a write of other bytes. Writes come one at a time.
class Disk {
 public:
  virtual ~Disk() = default;

  virtual int64_t bytes() const = 0;
  virtual void read(int64_t offset, std::span<std::byte> to) = 0;
  virtual void write(int64_t offset, std::span<const std::byte> from) = 0;
};

}  // namespace shardwise
