#include "data/files/cache_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <ctime>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

using FileTime = std::filesystem::file_time_type;

constexpr int64_t quickly_hashed = 16 << 20;

struct stat status_of_file(const Path& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  return status;
}

// Where a fact about a file is kept. The name changes whenever the file is touched.
Path note_about(const Path& path, const Path& cache, const std::string& fact, const char* ending) {
  const struct stat status = status_of_file(path);
  return (cache.empty() ? default_cache() : cache) /
         Hash()
             .add(fmt::format("{} {} {} {} {} {}", absolute(path).string(), status.st_ino, status.st_size,
                              status.st_ctim.tv_sec, status.st_ctim.tv_nsec, fact))
             .digest()
             .append(ending);
}

Path note_of_hash(const SteadyFile& file, const Path& cache, int64_t offset, int64_t bytes) {
  return note_about(file.path(), cache, fmt::format("{} {}", offset, bytes), ".hash");
}

Path mark_of(const Path& entry) { return Path(entry).replace_extension(".used"); }

struct CacheFile {
  bool is_tokens() const { return path.extension() == ".tokens"; }
  bool is_partial() const { return path.extension() == ".partial"; }

  Path path;
  int64_t bytes;
  FileTime used;
};

// Each is named by a digest and one of these endings, and has a further ending while it is being written.
bool is_own_name(const std::string& name) {
  constexpr std::array endings{".tokens", ".used", ".lock", ".hash", ".whole", ".format", ".trial", ".scores"};
  if (name.find_first_not_of("0123456789abcdef") != digest_bytes) return false;
  const std::string rest = name.substr(digest_bytes);
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    return rest == ending || (rest.starts_with(ending + ".") && rest.ends_with(".partial"));
  });
}

// Returns the cache's files, least recently used first. Other processes may remove files meanwhile.
std::vector<CacheFile> own_files(const Path& cache) {
  std::vector<CacheFile> files;
  std::error_code error;
  for (const Path& path : std::filesystem::directory_iterator(cache, error)) {
    if (!is_own_name(path.filename())) continue;
    CacheFile file{path, static_cast<int64_t>(file_size(path, error)), last_write_time(path, error)};
    if (error) continue;
    if (file.is_tokens()) file.used = std::max(file.used, last_write_time(mark_of(path), error));
    files.push_back(std::move(file));
  }
  std::ranges::sort(files, {}, &CacheFile::used);
  return files;
}

// A run locks each file that it reads or writes. Where the file system has no locks, `if_unknown` decides.
bool remove_unless_held(const CacheFile& file, bool if_unknown) {
  const int descriptor = ::open(file.path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
  if (descriptor < 0) return false;
  const bool is_free = ::flock(descriptor, LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && if_unknown);
  const bool is_removed = is_free && ::unlink(file.path.c_str()) == 0;
  ::close(descriptor);
  if (is_removed && file.is_tokens()) ::unlink(mark_of(file.path).c_str());
  return is_removed;
}

}  // namespace

bool prepare_cache(const Path& cache) {
  std::error_code ignored;
  const Path folder = cache.has_filename() ? cache : cache.parent_path();
  create_directories(folder.parent_path(), ignored);
  ::mkdir(folder.c_str(), 0700);
  return is_directory(folder, ignored) && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

Path default_cache() {
  if (!environment("SHARDWISE_CACHE").empty()) return with_home_expanded(environment("SHARDWISE_CACHE"));
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "shardwise"}, {"HOME", ".cache/shardwise"}}) {
    Path folder = Path(with_home_expanded(environment(variable))) / below;
    if (!folder.is_absolute() || !prepare_cache(folder)) continue;
    ::chmod(folder.c_str(), 0700);  // it may have been made for all to read
    return folder;
  }
  Path folder = std::filesystem::temp_directory_path() / fmt::format("shardwise-{}", ::geteuid());
  ::mkdir(folder.c_str(), 0700);
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != ::geteuid()) {
    refuse("there is no folder for tokenised text: neither ~/.cache nor {} can be used. Set data.cache_dir.",
           folder.string());
  }
  return folder;
}

std::string fresh_content_hash(const SteadyFile& file, const Path& cache, int64_t offset, int64_t bytes) {
  // A file that was written a moment ago may change again without its time doing so.
  const bool worth_a_note =
      file.size() > quickly_hashed && std::time(nullptr) > status_of_file(file.path()).st_ctim.tv_sec + 2;
  const Path note = worth_a_note ? note_of_hash(file, cache, offset, bytes) : Path();
  std::string digest = hash_of(file, bytes, offset);
  if (worth_a_note && prepare_cache(note.parent_path())) write_note(note, digest);
  return digest;
}

std::string content_hash(const SteadyFile& file, const Path& cache, int64_t offset, int64_t bytes) {
  const Path note = file.size() > quickly_hashed ? note_of_hash(file, cache, offset, bytes) : Path();
  std::error_code missing;
  const bool is_noted = file_size(note, missing) == digest_bytes && ::access(note.c_str(), R_OK) == 0;
  std::string digest = is_noted ? read_file(note, digest_bytes) : fresh_content_hash(file, cache, offset, bytes);
  file.expect_content(offset, bytes, digest);
  return digest;
}

// A large file is read whole only the first time, and again once it has been touched.
bool has_right_checksum(const SteadyFile& file, const Path& cache) {
  const Path note = note_about(file.path(), cache, "", ".whole");
  if (exists(note)) return true;
  const int64_t body = file.size() - digest_bytes;
  if (body < 0 || hash_of(file, body) != file.read(body, digest_bytes)) return false;
  if (file.size() > quickly_hashed) write_note(note, "");
  return true;
}

// The time is kept on a file of its own, since touching the entry would void the notes about it.
void mark_as_used(const Path& entry) {
  const Path mark = mark_of(entry);
  std::error_code read_only;
  if (!exists(mark, read_only)) write_note(mark, "");
  last_write_time(mark, FileTime::clock::now(), read_only);
}

CacheContents inspect_cache(const Path& cache) {
  CacheContents contents;
  for (const CacheFile& file : own_files(cache)) {
    contents.tokenised_files += file.is_tokens() ? 1 : 0;
    contents.bytes += file.bytes;
  }
  return contents;
}

void clear_cache(const Path& cache) {
  for (const CacheFile& file : own_files(cache)) remove_unless_held(file, /*if_unknown=*/true);
}

void trim_cache(const Path& cache, int64_t most_bytes, FileTime spared_since) {
  const std::vector<CacheFile> files = own_files(cache);
  int64_t bytes = 0;
  for (const CacheFile& file : files) bytes += file.is_tokens() ? file.bytes : 0;
  for (const CacheFile& file : files) {
    const auto age = spared_since - file.used;
    const bool is_old = age > std::chrono::days(1);
    // A file of tokens is locked before its first byte is written. A note is written in a moment, and not locked.
    const bool is_left_over =
        file.is_partial() &&
        (is_old || (file.bytes > 0 && file.path.filename().string().find(".tokens.") != std::string::npos));
    const bool is_beyond_limit = file.is_tokens() && bytes > most_bytes && file.used < spared_since;
    if (!is_left_over && !is_beyond_limit && age < std::chrono::days(30)) continue;
    if (remove_unless_held(file, /*if_unknown=*/is_old) && file.is_tokens()) bytes -= file.bytes;
  }
}

}  // namespace shardwise
