// A Disk in a file without a name. No other process can open it, and the system frees it however this one ends.
#pragma once

#include <string>

#include "runtime/disk.h"
#include "runtime/io/file.h"

namespace shardwise {

class DiskFile final : public Disk {
 public:
  // Reserves all of its space, so that a run which starts cannot find the disk full later. It refuses a folder that
  // cannot take the file.
  DiskFile(Path folder, int64_t bytes);

  int64_t bytes() const override { return bytes_; }
  void read(int64_t offset, std::span<std::byte> to) override;
  void write(int64_t offset, std::span<const std::byte> from) override;

  // Why this folder takes RAM after all. Empty if it does not.
  const std::string& warning() const { return warning_; }

 private:
  void read_pages(int64_t offset, std::span<std::byte> to) const;
  void write_pages(int64_t offset, std::span<const std::byte> from) const;
  template <class Transfer>
  void in_chunks(int64_t offset, int64_t count, const Transfer& transfer) const;

  Path folder_;
  File file_;
  int64_t bytes_;
  std::string warning_;
};

}  // namespace shardwise
