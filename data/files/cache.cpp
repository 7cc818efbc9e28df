#include "data/files/cache.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <ctime>

#include "data/files/tokenize.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

constexpr const char* layout_version = "1";  // part of every key

bool is_writable(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  return !error && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

Path default_cache() {
  if (!environment("SHARDWISE_CACHE").empty()) return environment("SHARDWISE_CACHE");
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "shardwise"}, {"HOME", ".cache/shardwise"}}) {
    if (Path folder = Path(environment(variable)) / below; folder.is_absolute() && is_writable(folder)) return folder;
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

std::string content_hash(const Path& path, const Path& cache) {
  constexpr int64_t quickly_hashed = 16 << 20;
  const File opened = File::open(path);
  struct stat status{};
  ::fstat(opened.descriptor(), &status);
  const Path note = cache / Hash()
                                .add(fmt::format("{} {} {} {} {}", absolute(path).string(), status.st_ino,
                                                 status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec))
                                .digest()
                                .append(".hash");
  // A file that was written a moment ago may change again without its time doing so.
  const bool worth_a_note = status.st_size > quickly_hashed && std::time(nullptr) > status.st_ctim.tv_sec + 2;
  if (worth_a_note && exists(note) && file_size(note) == 32) return read_file(note, 32);

  std::string digest = hash_of(opened);
  if (worth_a_note) write_file(note, digest);
  return digest;
}

CachedFile::CachedFile(const Path& source, const DataOptions& options) : source_(source) {
  std::error_code ignored;
  create_directories(options.cache, ignored);
  Tokenization tokenization(source, options);
  format_ = tokenization.format();
  key_ = Hash().add(layout_version).add(content_hash(source, options.cache)).add(tokenization.fingerprint()).digest();
  const Path path = options.cache / (key_ + ".tokens");
  if (open(path)) return;

  if (!is_writable(options.cache)) {
    refuse("the cache of tokenised text, {}, cannot be written. Set data.cache_dir.", options.cache.string());
  }
  const File lock = File::create(options.cache / (key_ + ".lock"));
  ::flock(lock.descriptor(), LOCK_EX);  // where there are no locks, each process writes a whole file of its own
  const std::unique_ptr<const char, int (*)(const char*)> remover(lock.path().c_str(), ::unlink);
  if (!open(path)) write(path, tokenization);
  if (!open(path)) throw std::runtime_error(path.string() + ": is not as it was written a moment ago.");
}

// False if it is missing or cut short.
bool CachedFile::open(const Path& path) {
  if (!exists(path)) return false;
  file_ = std::make_unique<MappedFile>(path);
  const std::string_view bytes = file_->bytes();
  if (bytes.size() < sizeof(Header)) return false;
  std::memcpy(&header_, bytes.data(), sizeof(Header));
  const bool has_rows = format_.value_or(RowFormat::text) != RowFormat::text;
  const auto counts = [&](int64_t count) { return count >= 0 && count <= std::ssize(bytes); };
  return (has_rows ? header_.token_bytes == 8 : header_.token_bytes == 2 || header_.token_bytes == 4) &&
         counts(header_.tokens) && counts(header_.rows) &&
         sizeof(Header) + header_.tokens * header_.token_bytes + header_.rows * sizeof(Row) == bytes.size();
}

void CachedFile::write(const Path& path, Tokenization& tokenization) {
  const bool stream = tokenization.is_stream();
  Header header{.token_bytes = stream ? (tokenization.is_narrow() ? 2 : 4) : 8, .tokens = 0, .rows = 0};
  NewFile file(path);
  Appender tokens(file.file(), sizeof(Header));
  const File rows = File::nameless(path.parent_path());
  Appender index(rows);
  tokenization.run([&](const LabelledIds& piece) {
    for (size_t token = 0; token < piece.ids.size(); ++token) {
      const std::array pair{piece.ids[token], stream ? 0 : piece.labels[token]};
      tokens.add(pair.data(), header.token_bytes);
    }
    if (!stream) {
      const auto targets = std::ranges::count_if(std::span(piece.labels).subspan(piece.ids.empty() ? 0 : 1),
                                                 [](int32_t label) { return label != no_target; });
      const Row row{header.tokens, static_cast<int32_t>(piece.ids.size()), static_cast<int32_t>(targets)};
      index.add(&row, sizeof(row));
      ++header.rows;
    }
    header.tokens += std::ssize(piece.ids);
  });
  index.flush();
  std::vector<std::byte> part;
  for (int64_t first = 0; first < rows.size(); first += std::ssize(part)) {
    part.resize(std::min<int64_t>(1 << 20, rows.size() - first));
    rows.read_at(first, part);
    tokens.add(part.data(), part.size());
  }
  tokens.flush();
  file.file().write_at(0, std::as_bytes(std::span(&header, 1)));
  file.publish();
}

std::string_view CachedFile::tokens() const {
  return file().bytes().substr(sizeof(Header), header_.tokens * header_.token_bytes);
}

std::string_view CachedFile::index() const { return file().bytes().substr(sizeof(Header) + tokens().size()); }

CachedFile::Row CachedFile::row(int64_t number) const {
  Row row{};
  std::memcpy(&row, index().data() + number * sizeof(Row), sizeof(Row));
  if (row.first < 0 || row.tokens < 0 || row.first > header_.tokens - row.tokens || row.targets < 0 ||
      row.targets > row.tokens) {
    refuse("{}: is damaged. Remove it, and {} will be tokenised again.", file().path().string(), source_.string());
  }
  return row;
}

}  // namespace shardwise
