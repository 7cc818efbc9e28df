#include "data/files/tokenize.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "data/files/cache_folder.h"
#include "data/files/llmc.h"
#include "data/files/table.h"
#include "data/tokenizer/unicode.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

bool is_columnar(const Path& path) { return table_kind(path).value_or(TableKind::csv) != TableKind::csv; }

std::optional<TextFile> open_unless_columnar(const Path& path) {
  return is_columnar(path) ? std::nullopt : std::optional(TextFile(path));
}

Records open_records(const Path& path, const std::optional<TextFile>& text, const DataOptions& options) {
  const std::optional<TableKind> kind = table_kind(path);
  if (!text) return Records({path, open_columnar(path, kind.value_or(TableKind::arrow)), "row"});
  if (!kind) return Records({path, text->open()});
  return Records({path, open_csv(path, text->open(), headers_that_suffice(options.columns))});
}

RowEncoder encoder_for(const Path& path, const DataOptions& options) {
  return {.format = options.format.value_or(RowFormat::text),
          .format_is_stated = options.format.has_value(),
          .vocabulary = options.vocabulary,
          .token_types = options.token_types,
          .rules = options.rules,
          .columns = options.columns,
          .cells_are_text = table_kind(path) == TableKind::csv,
          .task = options.task,
          .row_length = options.row_length.value_or(options.sequence_length),
          .may_cut = options.may_cut_rows};
}

// All but the file's content that its rows depend on. It is empty for JSON rows under our own names.
std::string reading_of(const Path& path, const DataOptions& options) {
  return (table_kind(path) ? " " + content_extension(path) : "") +
         (options.columns.empty() ? "" : " " + json_text(options.columns));
}

// Hands a record to `work` as an object, and puts its place before what that refuses.
template <class Work>
auto with_row(const Piece& record, const std::string& place, const Work& work) {
  const std::string where = fmt::format("{} {}", place, record.line);
  OrderedJson row = parse_ordered_json(record.text, where);
  try {
    return work(std::move(row));
  } catch (const InputError& error) {
    refuse("{}: {}", where, error.what());
  }
}

// Encodes a few MiB of pieces at a time. `done` gets their results, and how far the last of them is through the file.
// Of several faults, the first in the file is thrown.
template <class Source, class Encode, class Done>
DataNotes in_parallel(Source pieces, int threads, const Encode& encode, const Done& done) {
  ThreadPool pool(threads);
  std::vector<EncoderState> states(threads);
  for (bool more = true; more;) {
    std::vector<Piece> batch;
    std::exception_ptr late_fault;
    try {
      for (size_t bytes = 0; more && bytes < threads * (size_t{1} << 20);) {
        std::optional<Piece> piece = pieces.next();
        more = piece.has_value();
        if (piece) bytes += batch.emplace_back(std::move(*piece)).text.size() + 256;
      }
    } catch (const InputError&) {
      late_fault = std::current_exception();
    }
    std::vector<std::invoke_result_t<Encode, Piece, EncoderState&>> results(batch.size());
    std::vector<std::exception_ptr> faults(batch.size());
    std::atomic<int64_t> first_fault = INT64_MAX;
    pool.run(std::ssize(batch), [&](int64_t index, int worker) {
      try {
        if (index < first_fault) results[index] = encode(batch[index], states[worker]);
      } catch (const InputError&) {
        faults[index] = std::current_exception();
        first_fault = index;
      }
    });
    faults.push_back(late_fault);
    for (const std::exception_ptr& fault : faults) {
      if (fault) std::rethrow_exception(fault);
    }
    if (!batch.empty()) done(results, batch.back().progress);
  }
  for (size_t worker = 1; worker < states.size(); ++worker) states.front().notes.add(states[worker].notes);
  return states.front().notes;
}

std::optional<RowFormat> read_first_format(const Path& path, const DataOptions& options) {
  Records records = open_records(path, open_unless_columnar(path), options);
  const std::optional<Piece> record = records.next();
  if (!record || options.format) return record ? options.format : std::nullopt;
  return with_row(*record, records.place(),
                  [&](OrderedJson row) { return encoder_for(path, options).format_of(std::move(row)); });
}

}  // namespace

bool has_json_extension(const Path& path) {
  const std::string extension = content_extension(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

bool holds_records(const Path& path, const DataOptions& options) {
  if (has_json_extension(path) || table_kind(path)) return true;
  return (options.format || !options.columns.empty() || options.task != RowTask::tokens) && is_regular_file(path) &&
         !holds_ids(path) && TextFile(path).starts_like_json();
}

// The answer for a table is kept, so that one which has been tokenised is not opened in Python again.
std::optional<RowFormat> first_format(const Path& path, const DataOptions& options) {
  if (!table_kind(path) || !options.keeps_notes || options.task != RowTask::tokens)
    return read_first_format(path, options);
  const Path cache = options.cache.empty() ? default_cache() : options.cache;
  prepare_cache(cache);
  const std::string key =
      content_hash(SteadyFile(path), cache) + reading_of(path, options) + options.rules.fingerprint();
  const Path note = cache / (Hash().add(key).add(options.format ? name_of(*options.format) : "").digest() + ".format");
  if (const auto noted = ::access(note.c_str(), R_OK) == 0 ? row_format_named(read_text(note)) : std::nullopt)
    return noted;
  const std::optional<RowFormat> format = read_first_format(path, options);
  if (format) write_note(note, name_of(*format));
  return format;
}

Tokenization::Tokenization(const Path& path, const DataOptions& options)
    : path_(path),
      options_(options),
      source_(path),
      text_(open_unless_columnar(path)),
      encoder_(encoder_for(path, options)) {
  if (holds_records(path, options)) format_ = first_format(path, options).value_or(RowFormat::text);
  if (!format_ && text_ && text_->starts_like_json() && !options.is_plain_text) {
    refuse(
        "{}: starts as JSON rows do, but its name says that it is plain text.\nTo read its rows, end its name with "
        ".jsonl. To train on it as text, braces and all, set data.format to plain.",
        path.string());
  }
  encoder_.format = format_.value_or(RowFormat::text);
  if (!is_tokenised(encoder_.format)) encoder_.tokenizer = &options.tokenizer();
  if (is_conversation(encoder_.format)) encoder_.chat = &options.chat();
  if (options.padding) encoder_.padding = options.padding(is_tokenised(encoder_.format));
}

std::string Tokenization::fingerprint() const {
  const std::string of_task = encoder_.task == RowTask::tokens
                                  ? ""
                                  : fmt::format(" {} {} {} {}", static_cast<int>(encoder_.task), encoder_.row_length,
                                                encoder_.may_cut, encoder_.padding.value_or(-1));
  return fmt::format("{} {} {} {} {} {}", format_ ? name_of(*format_) : "plain", options_.format.has_value(),
                     is_stream() ? 0 : encoder_.vocabulary + (encoder_.token_types << 32),
                     encoder_.tokenizer != nullptr ? encoder_.tokenizer->fingerprint() : "",
                     encoder_.chat != nullptr ? encoder_.chat->fingerprint() : "",
                     format_ ? options_.rules.fingerprint() + reading_of(path_, options_) + of_task : "");
}

void Tokenization::report_progress(double progress) const {
  const auto done = static_cast<int64_t>(progress * static_cast<double>(source_.size()));
  if (options_.on_progress) options_.on_progress(path_, done, source_.size());
}

DataNotes Tokenization::run(const std::function<void(const LabelledIds&)>& take) const {
  if (!format_ && text_) return run_on_text(*text_, take);
  Records records = open_records(path_, text_, options_);
  const std::string place = records.place();
  return in_parallel(
      std::move(records), options_.threads,
      [&](const Piece& record, EncoderState& state) {
        return with_row(record, place, [&](OrderedJson row) { return encoder_.encode(std::move(row), state); });
      },
      [&](const std::vector<std::vector<LabelledIds>>& rows, double progress) {
        for (const std::vector<LabelledIds>& samples : rows) std::ranges::for_each(samples, std::cref(take));
        report_progress(progress);
      });
}

DataNotes Tokenization::run_on_text(const TextFile& file, const std::function<void(const LabelledIds&)>& take) const {
  const std::string_view line_end = file.line_end();
  const std::optional<int32_t> end = encoder_.tokenizer->end_token();
  std::optional<int32_t> last = end;
  DataNotes notes = in_parallel(
      Runs(file, *encoder_.tokenizer), options_.threads,
      [&](const Piece& run, EncoderState& state) { return encode_run(run, line_end, state.words); },
      [&](const std::vector<LabelledIds>& runs, double progress) {
        for (const LabelledIds& run : runs) {
          take(run);
          if (!run.ids.empty()) last = run.ids.back();
        }
        report_progress(progress);
      });
  if (end && last != end) take({{*end}});
  return notes;
}

LabelledIds Tokenization::encode_run(const Piece& run, std::string_view line_end, WordCache& words) const {
  const Tokenizer& tokenizer = *encoder_.tokenizer;
  std::string text;
  for (size_t at = 0; at < run.text.size(); ++at) {
    const bool ends_line = run.text[at] == '\r' && std::string_view(run.text).substr(at).starts_with(line_end);
    text += ends_line ? '\n' : run.text[at];
    at += ends_line ? line_end.size() - 1 : 0;
  }
  LabelledIds all;
  try {
    run.end == std::ssize(run.text) ? tokenizer.encode_start(text, all.ids, words)
                                    : tokenizer.encode(text, all.ids, words, TextPlace::continued);
  } catch (const InputError& error) {
    const size_t valid = valid_utf8(text) % text.size();
    refuse("{}: line {}: {}", path_.string(), run.line + std::ranges::count(text.substr(0, valid), '\n'), error.what());
  }
  return all;
}

}  // namespace shardwise
