// Files, with errors that name them. Failing to open an input is an InputError, and failing to write is not.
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

// Who may read a new file, as far as the umask allows.
enum class Readers : uint8_t { all, owner };

class File {
 public:
  static File open(const Path& path);
  // Only to lock it, or to know it again.
  static File open_folder(const Path& path);
  // Opens a file for writing. One that exists is emptied, unless `keep` is set.
  static File create(const Path& path, bool keep = false);
  // The same, but it fails if the file exists.
  static File create_new(const Path& path, Readers readers = Readers::all);
  // A temporary file in `folder`, which disappears when it is closed.
  static File nameless(const Path& folder);

  const Path& path() const { return path_; }
  int descriptor() const { return *descriptor_; }
  int64_t size() const;

  void read_at(int64_t offset, std::span<std::byte> bytes) const;
  void write_at(int64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;
  // Syncs and closes. A network file system may report a failed write only then.
  void finish() const;
  void truncate(int64_t size) const;

 private:
  File(Path path, int descriptor);

  Path path_;
  std::shared_ptr<int> descriptor_;
};

// A file that gets its name once it is whole, and is removed if it never is.
class NewFile {
 public:
  explicit NewFile(Path path, Readers readers = Readers::all);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  const File& file() const { return file_; }
  void publish() const;

 private:
  Path path_;
  File file_;
};

// Buffered writes, one after another. What is not flushed is lost.
class Appender {
 public:
  explicit Appender(File file, int64_t offset = 0) : file_(std::move(file)), offset_(offset) {}

  void add(const void* bytes, size_t count) {
    buffer_.append(static_cast<const char*>(bytes), count);
    if (buffer_.size() >= 1 << 20) flush();
  }
  void flush();

 private:
  File file_;
  int64_t offset_;
  std::string buffer_;
};

// Refuses a file of more than `limit` bytes.
std::string read_file(const Path& path, int64_t limit);
// As UTF-8, however it was saved. It may have 64 MiB.
std::string read_text(const Path& path);
// Replaces a file atomically: if the process dies, the path has either the old content or all of the new.
void write_file(const Path& path, std::string_view text, Readers readers = Readers::all);
// The same for a file that only saves work, such as a remembered hash. Only its owner may read it, and a full or
// read-only disk is no error.
void write_note(const Path& path, std::string_view text);
// The temporary name under which a folder is written until it is complete.
Path partial_name(const Path& path);
// Renames, and makes the new name durable.
void publish(const Path& from, const Path& to);

// Refuses a path where no file can be written. Call it before the work that would fill the file.
void check_output_file(std::string_view option, const Path& path);

// Replaces a leading ~ or ~USER as a shell does.
std::string with_home_expanded(const std::string& path);
std::string lowercase_extension(const Path& path);

// Empty where the variable is not set.
std::string environment(const char* name);

}  // namespace shardwise
