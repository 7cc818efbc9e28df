#include "data/files/cache.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>

#include "data/files/cache_folder.h"
#include "data/files/tokenize.h"
#include "data/rows/scored_rows.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

constexpr const char* layout_version = "3";  // part of every key
constexpr int64_t copy_step = 1 << 20;

CachedFile::Row row_of(const LabelledIds& sample, int64_t first) {
  const auto later = std::span(sample.labels).subspan(sample.ids.empty() ? 0 : 1);
  return {first, static_cast<int32_t>(sample.ids.size()),
          static_cast<int32_t>(std::ssize(later) - std::ranges::count(later, no_target))};
}

int32_t first_target_of(const LabelledIds& sample, RowFormat format) {
  if (format > RowFormat::answer) {
    const auto is_second = [](int32_t flags) { return (flags & ScoredSample::is_second) != 0; };
    return static_cast<int32_t>(
        std::find_if(sample.labels.begin() + ScoredSample::header, sample.labels.end(), is_second) -
        sample.labels.begin());
  }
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

CachedFile::CachedFile(const Path& source, const DataOptions& options) : source_(source), cache_(options.cache) {
  const bool is_writable = prepare_cache(options.cache);
  const Tokenization tokenization(source, options);
  format_ = tokenization.format();
  const std::string content = content_hash(tokenization.source(), options.cache);
  const std::string key = Hash().add(layout_version).add(content).add(tokenization.fingerprint()).digest();
  const Path path = options.cache / (key + ".tokens");
  if (open(path, options)) return;

  if (!is_writable) {
    refuse("the cache of tokenised text, {}, cannot be written. Set data.cache_dir.", options.cache.string());
  }
  const File lock = File::create(options.cache / (key + ".lock"));
  ::flock(lock.descriptor(), LOCK_EX);  // where there are no locks, each process writes a whole file of its own
  const std::unique_ptr<const char, int (*)(const char*)> remover(lock.path().c_str(), ::unlink);
  if (open(path, options)) return;
  const NewFile file(path, Readers::owner);
  ::flock(file.file().descriptor(), LOCK_SH);  // tells trim_cache() that its writer lives
  write(file, tokenization);
  // A file's size and time need not show a change, and ids under the name of other content would spoil later runs.
  if (fresh_content_hash(tokenization.source(), options.cache) != content) tokenization.source().fail_as_changed();
  file.publish();
  if (!open(path, options)) throw std::runtime_error(path.string() + ": is not as it was written a moment ago.");
}

// False if it is missing or damaged.
bool CachedFile::open(const Path& path, const DataOptions& options) {
  if (::access(path.c_str(), R_OK) != 0 || !has_right_checksum(file_.emplace(path), options.cache)) return false;
  file().hold();
  mark_as_used(path);
  file().read_at(0, std::as_writable_bytes(std::span(&header_, 1)));
  const int64_t notes_start = hashes().offset + hashes().bytes;
  const Json notes = parse_own_json(file().read(notes_start, file().size() - digest_bytes - notes_start));
  notes_ = {.ignored_fields = notes.at("ignored_fields"),
            .found_columns = notes.at("found_columns"),
            .has_rows = format_.has_value(),
            .used_cache = true};
  if (notes.contains("scored")) {
    FoundLabels& labels = notes_.labels;
    const Json& scored = notes["scored"];
    labels = {scored.at("names"), scored.at("least"), scored.at("largest"), scored.at("has_fractions"),
              scored.at("missing")};
    notes_.cut_rows = scored.at("cut_rows");
    notes_.dropped_rows = scored.at("dropped_rows");
  }
  if (options.notes != nullptr) options.notes->add(notes_);
  return true;
}

void CachedFile::write(const NewFile& file, const Tokenization& tokenization) {
  const bool stream = tokenization.is_stream();
  Header header{.token_bytes = stream ? (tokenization.is_narrow() ? 2 : 4) : 8, .tokens = 0, .rows = 0, .hashes = 0};
  Appender whole(file.file(), sizeof(Header));
  LaterPart index(file.file().path().parent_path());
  LaterPart first_targets(file.file().path().parent_path());
  LaterPart hashes(file.file().path().parent_path());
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
    if (!stream || (tokenization.format() && !piece.ids.empty())) {
      hashes.add(
          Hash::short_digest({reinterpret_cast<const char*>(piece.ids.data()), piece.ids.size() * sizeof(int32_t)}));
      ++header.hashes;
    }
    header.tokens += std::ssize(piece.ids);
  });
  index.append_to(whole);
  first_targets.append_to(whole);
  hashes.append_to(whole);
  Json kept = {{"ignored_fields", notes.ignored_fields}, {"found_columns", notes.found_columns}};
  if (const FoundLabels& labels = notes.labels; tokenization.format() > RowFormat::answer) {
    kept["scored"] = {{"names", labels.names},
                      {"least", labels.least},
                      {"largest", labels.largest},
                      {"has_fractions", labels.has_fractions},
                      {"missing", labels.missing},
                      {"cut_rows", notes.cut_rows},
                      {"dropped_rows", notes.dropped_rows}};
  }
  const std::string text = json_text(kept);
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

void CachedFile::visit_hashes(const std::function<void(int64_t, uint64_t)>& visit) const {
  constexpr int64_t step = 1 << 16;
  for (int64_t first = 0; first < header_.hashes; first += step) {
    std::vector<uint64_t> some(std::min(step, header_.hashes - first));
    file().read_at(hashes().offset + first * int64_t{sizeof(uint64_t)}, std::as_writable_bytes(std::span(some)));
    for (int64_t at = 0; at < std::ssize(some); ++at) visit(first + at, some[at]);
  }
}

std::string CachedFile::digest_of(Part part, Coverage coverage) const {
  return coverage == Coverage::whole ? content_hash(file(), cache_, part.offset, part.bytes)
                                     : sampled_hash(file(), part.offset, part.bytes);
}

void CachedFile::refuse_as_damaged() const {
  refuse("{}: is damaged. Remove it, and {} will be tokenised again.", file().path().string(), source_.string());
}

}  // namespace shardwise
