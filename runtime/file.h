// Files, with errors that name them. Failing to open an input is the user's to mend; failing to write is not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace shardwise {

using Path = std::filesystem::path;

class File {
 public:
  static File open(const Path& path);
  static File create(const Path& path);

  const Path& path() const { return path_; }
  int descriptor() const { return *descriptor_; }
  int64_t size() const;

  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;

 private:
  File(Path path, int descriptor);

  Path path_;
  std::shared_ptr<const int> descriptor_;
};

// Read-only. It holds no descriptor, so a corpus may have thousands of shards.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);

  const Path& path() const { return path_; }
  std::string_view bytes() const { return {memory_.get(), size_}; }
  // Hands back the pages of a part that has been read, so that resident memory does not grow with the file.
  void release(std::string_view part) const;

 private:
  Path path_;
  size_t size_ = 0;
  std::shared_ptr<char> memory_;
};

// Refuses a file of more than `limit` bytes.
std::string read_file(const Path& path, int64_t limit);
// Under the name stands the old file or the whole new one, whenever the process ends.
void write_file(const Path& path, std::string_view text);
// Renames, and makes the new name durable.
void publish(const Path& from, const Path& to);

std::string lowercase_extension(const Path& path);

// Drops a UTF-8 byte order mark, and refuses UTF-16 and UTF-32.
std::string_view without_byte_order_mark(std::string_view text, const Path& path);

// Empty where the variable is not set.
std::string environment(const char* name);

}  // namespace shardwise
