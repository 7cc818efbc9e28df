#include "data/files/tokenize.h"

#include <algorithm>
#include <atomic>

#include "data/files/llmc.h"
#include "data/tokenizer/unicode.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

TextFile open_text(const Path& path, const DataOptions& options) {
  return options.texts != nullptr ? options.texts->open(path, options.cache) : TextFile(path, options.cache);
}

// Hands a record to `work` as an object, and puts its place before what that refuses.
template <class Work>
auto with_row(const Piece& record, const Path& path, const Work& work) {
  const std::string where = fmt::format("{}: line {}", path.string(), record.line);
  OrderedJson row = parse_ordered_json(record.text, where);
  try {
    return work(std::move(row));
  } catch (const InputError& error) {
    refuse("{}: {}", where, error.what());
  }
}

// Encodes a few MiB of pieces at a time. `done` gets their results, and where the last of them ends. Of several faults,
// the first in the file is thrown.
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
    if (!batch.empty()) done(results, batch.back().end);
  }
  for (size_t worker = 1; worker < states.size(); ++worker) states.front().notes.add(states[worker].notes);
  return states.front().notes;
}

}  // namespace

bool is_json(const Path& path, const DataOptions& options) {
  const std::string extension = lowercase_extension(path);
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return true;
  return options.format && is_regular_file(path) && !holds_ids(path) && open_text(path, options).starts_like_json();
}

std::optional<RowFormat> first_format(const Path& path, const DataOptions& options) {
  const std::optional<Piece> record = Records(open_text(path, options)).next();
  if (!record || options.format) return record ? options.format : std::nullopt;
  return with_row(*record, path, [&](OrderedJson object) {
    Fields row(std::move(object), options.ignore_fields);
    return format_of(row, std::nullopt);
  });
}

Tokenization::Tokenization(const Path& path, const DataOptions& options)
    : path_(path),
      options_(options),
      file_(open_text(path, options)),
      encoder_{RowFormat::text, options.format.has_value(), options.vocabulary, options.token_types,
               options.ignore_fields} {
  if (is_json(path, options)) format_ = encoder_.format = first_format(path, options).value_or(RowFormat::text);
  if (!is_tokenised(encoder_.format)) encoder_.tokenizer = &options.tokenizer();
  if (is_conversation(encoder_.format)) encoder_.chat = &options.chat();
}

std::string Tokenization::fingerprint() const {
  return fmt::format("{} {} {} {} {} {}", format_ ? name_of(*format_) : "plain", options_.format.has_value(),
                     is_stream() ? 0 : encoder_.vocabulary + (encoder_.token_types << 32),
                     encoder_.tokenizer != nullptr ? encoder_.tokenizer->fingerprint() : "",
                     encoder_.chat != nullptr ? encoder_.chat->fingerprint() : "",
                     format_ ? json_text(options_.ignore_fields) : "");
}

void Tokenization::report_progress(int64_t done) const {
  if (options_.on_progress) options_.on_progress(path_, done, file_.size());
}

DataNotes Tokenization::run(const std::function<void(const LabelledIds&)>& take) const {
  if (!format_) return run_on_text(take);
  return in_parallel(
      Records(file_), options_.threads,
      [&](const Piece& record, EncoderState& state) {
        return with_row(record, path_, [&](OrderedJson row) { return encoder_.encode(std::move(row), state); });
      },
      [&](const std::vector<std::vector<LabelledIds>>& rows, int64_t done) {
        for (const std::vector<LabelledIds>& samples : rows) std::ranges::for_each(samples, std::cref(take));
        report_progress(done);
      });
}

DataNotes Tokenization::run_on_text(const std::function<void(const LabelledIds&)>& take) const {
  const std::string_view line_end = file_.line_end();
  const std::optional<int32_t> end = encoder_.tokenizer->end_token();
  std::optional<int32_t> last = end;
  DataNotes notes = in_parallel(
      Runs(file_, *encoder_.tokenizer), options_.threads,
      [&](const Piece& run, EncoderState& state) { return encode_run(run, line_end, state.words); },
      [&](const std::vector<LabelledIds>& runs, int64_t done) {
        for (const LabelledIds& run : runs) {
          take(run);
          if (!run.ids.empty()) last = run.ids.back();
        }
        report_progress(done);
      });
  if (end && last != end) take({{*end}});
  if (file_.starts_like_json())
    notes.warn(
        "a file that starts as JSON rows do is read as plain text, braces and all. End its name with .jsonl, or set "
        "data.format.");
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
