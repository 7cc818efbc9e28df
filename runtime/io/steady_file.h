// An input file that must stay as it is while it is in use. A read that finds it changed is an error that names it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "runtime/io/file.h"

namespace shardwise {

// Any thread may read. A process may have any number of these: once it has used a quarter of its descriptors, further
// files are opened anew for each read.
class SteadyFile {
 public:
  explicit SteadyFile(const Path& path);
  // For a file that has no name, and so stays open.
  explicit SteadyFile(const File& file);

  const Path& path() const { return path_; }
  int64_t size() const { return size_; }

  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  // Returns fewer bytes at the end of the file.
  std::string read(int64_t offset, int64_t count) const;

  // Tells it, and all of its copies, the hash_of() the part that matters. A file that gets a new modification time is
  // then hashed again, and counts as unchanged if that part is.
  void expect_content(int64_t offset, int64_t bytes, std::string digest) const;
  // Takes a shared lock, for as long as the file is kept open.
  void hold() const;

  [[noreturn]] void fail_as_changed() const;

 private:
  struct Version;

  bool is_unchanged(const File& file) const;

  Path path_;
  std::optional<File> file_;
  int64_t size_;
  std::shared_ptr<Version> version_;
};

}  // namespace shardwise
