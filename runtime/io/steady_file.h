// An input file that must stay as it is while it is in use. A read that finds it changed is an error that names it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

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
  int64_t size() const { return state_.first; }

  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  // Returns fewer bytes at the end of the file.
  std::string read(int64_t offset, int64_t count) const;

  [[noreturn]] void fail_as_changed() const;

 private:
  Path path_;
  std::optional<File> file_;
  std::pair<int64_t, int64_t> state_;  // its size and its modification time
};

}  // namespace shardwise
