#include "runtime/io/steady_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/error.h"

namespace shardwise {
namespace {

std::pair<int64_t, int64_t> size_and_time(const File& file) {
  struct stat status{};
  ::fstat(file.descriptor(), &status);
  return {status.st_size, status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec};
}

}  // namespace

SteadyFile::SteadyFile(const File& file) : path_(file.path()), file_(file), state_(size_and_time(file)) {}

SteadyFile::SteadyFile(const Path& path) : SteadyFile(File::open(path)) {
  // A new descriptor gets the lowest free number, which thus says how many are in use.
  if (file_ && file_->descriptor() >= ::sysconf(_SC_OPEN_MAX) / 4) file_.reset();
}

void SteadyFile::read_at(int64_t offset, std::span<std::byte> bytes) const {
  const File file = file_ ? *file_ : File::open(path_);
  try {
    file.read_at(offset, bytes);
  } catch (const InputError&) {
    if (size_and_time(file) == state_) throw;
  }
  if (size_and_time(file) != state_) fail_as_changed();
}

std::string SteadyFile::read(int64_t offset, int64_t count) const {
  std::string bytes(std::clamp<int64_t>(size() - offset, 0, count), '\0');
  read_at(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void SteadyFile::fail_as_changed() const {
  refuse("{}: was changed while it was being read. Start again once nothing writes to it.", path_.string());
}

}  // namespace shardwise
