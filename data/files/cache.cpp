#include "data/files/cache.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "data/files/tokenize.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

constexpr const char* layout_version = "2";  // part of every key
constexpr int64_t quickly_hashed = 16 << 20;
constexpr int64_t digest_bytes = 32;
constexpr int64_t copy_step = 1 << 20;

bool is_writable(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  return !error && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

struct stat status_of_file(const Path& path) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  return status;
}

// Where a fact about a file is kept. The name changes whenever the file is touched.
Path note_about(const Path& path, const Path& cache, const char* ending) {
  const struct stat status = status_of_file(path);
  return cache / Hash()
                     .add(fmt::format("{} {} {} {} {}", absolute(path).string(), status.st_ino, status.st_size,
                                      status.st_ctim.tv_sec, status.st_ctim.tv_nsec))
                     .digest()
                     .append(ending);
}

std::string fresh_content_hash(const SteadyFile& file, const Path& cache) {
  // A file that was written a moment ago may change again without its time doing so.
  const bool worth_a_note =
      file.size() > quickly_hashed && std::time(nullptr) > status_of_file(file.path()).st_ctim.tv_sec + 2;
  const Path note = note_about(file.path(), cache, ".hash");
  std::string digest = hash_of(file);
  if (worth_a_note) write_note(note, digest);
  return digest;
}

// A large file is read whole only the first time, and again once it has been touched.
bool has_right_checksum(const SteadyFile& file, const Path& cache) {
  const Path note = note_about(file.path(), cache, ".whole");
  if (exists(note)) return true;
  const int64_t body = file.size() - digest_bytes;
  if (body < 0 || hash_of(file, body) != file.read(body, digest_bytes)) return false;
  if (file.size() > quickly_hashed) write_note(note, "");
  return true;
}

CachedFile::Row row_of(const LabelledIds& sample, int64_t first) {
  const auto later = std::span(sample.labels).subspan(sample.ids.empty() ? 0 : 1);
  return {first, static_cast<int32_t>(sample.ids.size()),
          static_cast<int32_t>(std::ssize(later) - std::ranges::count(later, no_target))};
}

int32_t first_target_of(const LabelledIds& sample, RowFormat format) {
  for (int32_t at = 0; at < std::ssize(sample.labels); ++at) {
    const int32_t label = sample.labels[at];
    if (format == RowFormat::answer ? (label & AnswerLabel::starts) != 0 : at > 0 && label != no_target) return at;
  }
  return CachedFile::never;
}

// A part of a file that is written beside the part before it, and joined to that at the end.
class LaterPart {
 public:
  explicit LaterPart(const Path& folder) : file_(File::nameless(folder)), appender_(file_) {}

  void add(const auto& value) { appender_.add(&value, sizeof(value)); }
  void append_to(Appender& whole) {
    appender_.flush();
    const SteadyFile written(file_);
    for (int64_t first = 0; first < written.size(); first += copy_step) {
      const std::string bytes = written.read(first, copy_step);
      whole.add(bytes.data(), bytes.size());
    }
  }

 private:
  File file_;
  Appender appender_;
};

}  // namespace

Path default_cache() {
  if (!environment("SHARDWISE_CACHE").empty()) return with_home_expanded(environment("SHARDWISE_CACHE"));
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "shardwise"}, {"HOME", ".cache/shardwise"}}) {
    if (Path folder = Path(with_home_expanded(environment(variable))) / below;
        folder.is_absolute() && is_writable(folder))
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

std::string content_hash(const SteadyFile& file, const Path& cache) {
  const Path note = note_about(file.path(), cache, ".hash");
  const bool is_noted = file.size() > quickly_hashed && exists(note) && file_size(note) == digest_bytes;
  return is_noted ? read_file(note, digest_bytes) : fresh_content_hash(file, cache);
}

CachedFile::CachedFile(const Path& source, const DataOptions& options) : source_(source) {
  std::error_code ignored;
  create_directories(options.cache, ignored);
  const Tokenization tokenization(source, options);
  format_ = tokenization.format();
  const std::string content = content_hash(tokenization.source(), options.cache);
  const std::string key = Hash().add(layout_version).add(content).add(tokenization.fingerprint()).digest();
  const Path path = options.cache / (key + ".tokens");
  if (open(path, options)) return;

  if (!is_writable(options.cache)) {
    refuse("the cache of tokenised text, {}, cannot be written. Set data.cache_dir.", options.cache.string());
  }
  const File lock = File::create(options.cache / (key + ".lock"));
  ::flock(lock.descriptor(), LOCK_EX);  // where there are no locks, each process writes a whole file of its own
  const std::unique_ptr<const char, int (*)(const char*)> remover(lock.path().c_str(), ::unlink);
  if (open(path, options)) return;
  const NewFile file(path);
  write(file, tokenization);
  // A file's size and time need not show a change, and ids under the name of other content would spoil later runs.
  if (fresh_content_hash(tokenization.source(), options.cache) != content) tokenization.source().fail_as_changed();
  file.publish();
  if (!open(path, options)) throw std::runtime_error(path.string() + ": is not as it was written a moment ago.");
}

// False if it is missing or damaged.
bool CachedFile::open(const Path& path, const DataOptions& options) {
  if (!exists(path) || !has_right_checksum(file_.emplace(path), options.cache)) return false;
  file().read_at(0, std::as_writable_bytes(std::span(&header_, 1)));
  const int64_t notes_start = index().offset + index().bytes + rows() * int64_t{sizeof(int32_t)};
  const Json notes = parse_own_json(file().read(notes_start, file().size() - digest_bytes - notes_start));
  if (options.notes != nullptr) options.notes->add({notes.at("ignored_fields"), notes.at("warnings")});
  return true;
}

void CachedFile::write(const NewFile& file, const Tokenization& tokenization) {
  const bool stream = tokenization.is_stream();
  Header header{.token_bytes = stream ? (tokenization.is_narrow() ? 2 : 4) : 8, .tokens = 0, .rows = 0};
  Appender whole(file.file(), sizeof(Header));
  LaterPart index(file.file().path().parent_path());
  LaterPart first_targets(file.file().path().parent_path());
  const DataNotes notes = tokenization.run([&](const LabelledIds& piece) {
    for (size_t token = 0; token < piece.ids.size(); ++token) {
      const std::array pair{piece.ids[token], stream ? 0 : piece.labels[token]};
      whole.add(pair.data(), header.token_bytes);
    }
    if (!stream) {
      index.add(row_of(piece, header.tokens));
      first_targets.add(first_target_of(piece, tokenization.format().value_or(RowFormat::text)));
      ++header.rows;
    }
    header.tokens += std::ssize(piece.ids);
  });
  index.append_to(whole);
  first_targets.append_to(whole);
  const std::string text = json_text({{"ignored_fields", notes.ignored_fields}, {"warnings", notes.warnings}});
  whole.add(text.data(), text.size());
  whole.flush();
  file.file().write_at(0, std::as_bytes(std::span(&header, 1)));
  const SteadyFile body(file.file().path());
  const std::string checksum = hash_of(body);
  file.file().write_at(body.size(), std::as_bytes(std::span(checksum)));
}

std::vector<CachedFile::Row> CachedFile::read_rows(int64_t first, int64_t count) const {
  std::vector<Row> rows(count);
  file().read_at(index().offset + first * int64_t{sizeof(Row)}, std::as_writable_bytes(std::span(rows)));
  for (const Row& row : rows) {
    if (row.first < 0 || row.tokens < 0 || row.first > header_.tokens - row.tokens || row.targets < 0 ||
        row.targets > row.tokens)
      refuse_as_damaged();
  }
  return rows;
}

std::vector<int32_t> CachedFile::read_first_targets(int64_t first, int64_t count) const {
  std::vector<int32_t> places(count);
  file().read_at(index().offset + index().bytes + first * int64_t{sizeof(int32_t)},
                 std::as_writable_bytes(std::span(places)));
  return places;
}

void CachedFile::refuse_as_damaged() const {
  refuse("{}: is damaged. Remove it, and {} will be tokenised again.", file().path().string(), source_.string());
}

}  // namespace shardwise
