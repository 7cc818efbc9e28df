#include "runtime/io/file.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <random>
#include <system_error>

#include "runtime/error.h"
#include "runtime/io/encoding.h"
#include "runtime/io/text.h"
#include "runtime/tensor.h"

namespace shardwise {
namespace {

[[noreturn]] void fail(std::string_view action, const Path& path) {
  throw std::system_error(errno, std::generic_category(), fmt::format("{}: cannot {}", path.string(), action));
}

}  // namespace

File::File(Path path, int descriptor)
    : path_(std::move(path)), descriptor_(new int(descriptor), [](const int* open) {
        if (*open >= 0) ::close(*open);
        delete open;
      }) {}

File File::open(const Path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer before it could be refused.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) refuse("{}: cannot open: {}.", path.string(), std::generic_category().message(errno));
  File file(path, descriptor);
  if (!is_regular_file(path)) {
    refuse("{}: is {}, but a regular file is needed.", path.string(),
           is_directory(path) ? "a folder" : "a pipe or device");
  }
  return file;
}

File File::open_folder(const Path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY);
  if (descriptor < 0) fail("open", path);
  return {path, descriptor};
}

File File::create(const Path& path, bool keep) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | (keep ? 0 : O_TRUNC) | O_CLOEXEC, 0666);
  if (descriptor < 0) fail("create", path);
  return {path, descriptor};
}

File File::create_new(const Path& path, Readers readers) {
  const int descriptor =
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, readers == Readers::all ? 0666 : 0600);
  if (descriptor < 0) fail("create", path);
  return {path, descriptor};
}

File File::nameless(const Path& folder) {
  std::string name = folder / "scratch-XXXXXX";
  const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) fail("create a file in it", folder);
  ::unlink(name.c_str());
  return {name, descriptor};
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail("inspect", path_);
  return status.st_size;
}

void File::read_at(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = ::pread(descriptor(), bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail("read", path_);
    if (done == 0) refuse("{}: ends early, at byte {}.", path_.string(), offset);
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void File::write_at(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = ::pwrite(descriptor(), bytes.data(), bytes.size(), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) fail("write", path_);
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void File::sync() const {
  if (::fsync(descriptor()) != 0) fail("sync", path_);
}

void File::finish() const {
  sync();
  if (::close(std::exchange(*descriptor_, -1)) != 0) fail("close", path_);
}

void File::truncate(int64_t size) const {
  if (::ftruncate(descriptor(), size) != 0) fail("shorten", path_);
}

NewFile::NewFile(Path path, Readers readers)
    : path_(std::move(path)),
      file_(File::create_new(fmt::format("{}.{:08x}.partial", path_.string(), std::random_device()()), readers)) {}

NewFile::~NewFile() { ::unlink(file_.path().c_str()); }

void NewFile::publish() const {
  file_.finish();
  shardwise::publish(file_.path(), path_);
}

void Appender::flush() {
  file_.write_at(offset_, std::as_bytes(std::span(buffer_)));
  offset_ += std::ssize(buffer_);
  buffer_.clear();
}

std::string read_file(const Path& path, int64_t limit) {
  const File file = File::open(path);
  if (file.size() > limit) {
    refuse("{}: has {}, but such a file may have {} at most.", path.string(), format_bytes(file.size()),
           format_bytes(limit));
  }
  std::string text(file.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_text(const Path& path) {
  return TextDecoder(path.string()).decode(read_file(path, 64 << 20), /*is_last=*/true);
}

void write_file(const Path& path, std::string_view text, Readers readers) {
  const NewFile file(path, readers);
  file.file().write_at(0, std::as_bytes(std::span(text)));
  file.publish();
}

void write_note(const Path& path, std::string_view text) {
  try {
    write_file(path, text, Readers::owner);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next reader works it out again
  }
}

Path partial_name(const Path& path) { return path.string() + ".partial"; }

void publish(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail("rename", from);
  const int folder = ::open(absolute(to).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) fail("open the folder", to);
  const bool synced = ::fsync(folder) == 0 || errno == EINVAL;  // some file systems cannot sync a folder
  ::close(folder);
  if (!synced) fail("sync the folder", to);
}

void check_output_file(std::string_view option, const Path& path) {
  if (path.empty() || is_directory(path) || !is_directory(absolute(path).parent_path())) {
    refuse("{} is {}, but it must name a file in a folder that exists.", option, path.string());
  }
}

std::string with_home_expanded(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  if (slash == 1 && !environment("HOME").empty()) return environment("HOME") + path.substr(1);
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  slash == 1 ? ::getpwuid_r(::getuid(), &entry, strings.data(), strings.size(), &found)
             : ::getpwnam_r(path.substr(1, slash - 1).c_str(), &entry, strings.data(), strings.size(), &found);
  return found == nullptr ? path : found->pw_dir + path.substr(slash);
}

std::string lowercase_extension(const Path& path) { return lowercase(path.extension().string()); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets a variable
  return value == nullptr ? "" : value;
}

}  // namespace shardwise
