#include "runtime/io/steady_file.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

std::pair<int64_t, int64_t> size_and_time(const File& file) {
  struct stat status{};
  ::fstat(file.descriptor(), &status);
  return {status.st_size, status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec};
}

}  // namespace

struct SteadyFile::Version {
  std::atomic<int64_t> time;  // of the last modification
  std::mutex mutex;           // for the rest
  int64_t offset = 0;
  int64_t bytes = 0;
  std::string digest;
};

SteadyFile::SteadyFile(const File& file)
    : path_(file.path()), file_(file), size_(file.size()), version_(std::make_shared<Version>()) {
  version_->time = size_and_time(file).second;
}

SteadyFile::SteadyFile(const Path& path) : SteadyFile(File::open(path)) {
  // A new descriptor gets the lowest free number, which thus says how many are in use.
  if (file_ && file_->descriptor() >= ::sysconf(_SC_OPEN_MAX) / 4) file_.reset();
}

void SteadyFile::expect_content(int64_t offset, int64_t bytes, std::string digest) const {
  const std::lock_guard lock(version_->mutex);
  version_->offset = offset;
  version_->bytes = bytes;
  version_->digest = std::move(digest);
}

void SteadyFile::hold() const {
  if (file_) ::flock(file_->descriptor(), LOCK_SH | LOCK_NB);
}

bool SteadyFile::is_unchanged(const File& file) const {
  const auto [size, time] = size_and_time(file);
  if (size != size_ || time == version_->time) return size == size_;
  const std::lock_guard lock(version_->mutex);
  if (time == version_->time) return true;
  if (version_->digest.empty() || hash_of(SteadyFile(file), version_->bytes, version_->offset) != version_->digest)
    return false;
  version_->time = time;
  return true;
}

void SteadyFile::read_at(int64_t offset, std::span<std::byte> bytes) const {
  const File file = file_ ? *file_ : File::open(path_);
  try {
    file.read_at(offset, bytes);
  } catch (const InputError&) {
    if (is_unchanged(file)) throw;
  }
  if (!is_unchanged(file)) fail_as_changed();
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
