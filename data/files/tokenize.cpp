#include "data/files/tokenize.h"

#include <algorithm>

#include "data/tokenizer/unicode.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

// Puts the place before what `work` refuses.
template <class Work>
auto at_line(const Path& path, int64_t line, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    refuse("{}: line {}: {}", path.string(), line, error.what());
  }
}

Json parse_row(const Piece& record, const Path& path) {
  const std::string where = fmt::format("{}: line {}", path.string(), record.line);
  if (record.text.front() != '{')
    refuse(R"({}: is no JSON object. Each line must be one row, such as {{"text": "..."}}.)", where);
  if (record.text.find_first_not_of("{ \t") == std::string_view::npos) {
    refuse("{}: opens an object that goes on in later lines. Put each row in one line, or all rows in one array.",
           where);
  }
  return parse_json(record.text, where);
}

// Encodes a few MiB of pieces at a time. Of several faults, the first in the file is thrown.
template <class Source, class Encode, class Done>
void in_parallel(Source pieces, int threads, const Encode& encode, const Done& done) {
  ThreadPool pool(threads);
  std::vector<PieceCache> caches(threads);
  for (bool more = true; more;) {
    std::vector<Piece> batch;
    std::exception_ptr late_fault;
    try {
      for (size_t bytes = 0; more && bytes < threads * (size_t{1} << 20);) {
        const std::optional<Piece> piece = pieces.next();
        more = piece.has_value();
        if (piece) bytes += batch.emplace_back(*piece).text.size() + 64;
      }
    } catch (const InputError&) {
      late_fault = std::current_exception();
    }
    std::vector<LabelledIds> results(batch.size());
    std::vector<std::exception_ptr> faults(batch.size());
    pool.run(std::ssize(batch), [&](int64_t index, int worker) {
      try {
        results[index] = encode(batch[index], caches[worker]);
      } catch (const InputError&) {
        faults[index] = std::current_exception();
      }
    });
    faults.push_back(late_fault);
    for (const std::exception_ptr& fault : faults) {
      if (fault) std::rethrow_exception(fault);
    }
    if (!batch.empty()) done(results, batch.back());
  }
}

}  // namespace

bool is_json(const Path& path) {
  const std::string extension = lowercase_extension(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

RowFormat first_format(std::string_view text, const Path& path, const DataOptions& options) {
  if (options.format) return *options.format;
  const std::optional<Piece> record = Records(text, path.string()).next();
  if (!record) return RowFormat::input_ids;
  const Json row = parse_row(*record, path);
  return at_line(path, record->line, [&] { return format_of(row); });
}

Tokenization::Tokenization(const Path& path, const DataOptions& options)
    : path_(path),
      options_(options),
      file_(options.texts != nullptr ? options.texts->take(path, options.cache) : TextFile(path, options.cache)),
      encoder_{RowFormat::text, options.vocabulary, options.token_types} {
  if (is_json(path)) format_ = encoder_.format = first_format(file_.text(), path, options);
  if (!is_tokenised(encoder_.format)) encoder_.tokenizer = &options.tokenizer();
  if (is_conversation(encoder_.format)) encoder_.chat = &options.chat();
}

std::string Tokenization::fingerprint() const {
  return fmt::format("{} {} {} {} {}", format_ ? name_of(*format_) : "plain", options_.format.has_value(),
                     is_stream() ? 0 : encoder_.vocabulary + (encoder_.token_types << 32),
                     encoder_.tokenizer != nullptr ? encoder_.tokenizer->fingerprint() : "",
                     encoder_.chat != nullptr ? encoder_.chat->fingerprint() : "");
}

void Tokenization::run(const std::function<void(const LabelledIds&)>& take) {
  const std::string_view text = file_.text();
  const auto done = [&](const std::vector<LabelledIds>& results, const Piece& last) {
    std::ranges::for_each(results, std::cref(take));
    file_.release_up_to(last.text);
    if (options_.on_progress)
      options_.on_progress(path_, last.text.data() + last.text.size() - text.data(), std::ssize(text));
  };
  if (format_) {
    return in_parallel(
        Records(text, path_.string()), options_.threads,
        [&](const Piece& record, PieceCache& cache) { return encode_record(record, cache); }, done);
  }
  const std::string_view line_end = file_.line_end();
  in_parallel(
      Runs(text, path_.string(), *encoder_.tokenizer), options_.threads,
      [&](const Piece& run, PieceCache& cache) { return encode_run(run, line_end, cache); }, done);
  if (const std::optional<int32_t> end = encoder_.tokenizer->end_token(); end && !text.empty()) take({{*end}});
}

LabelledIds Tokenization::encode_run(const Piece& run, std::string_view line_end, PieceCache& cache) const {
  const Tokenizer& tokenizer = *encoder_.tokenizer;
  std::string text;
  for (size_t at = 0; at < run.text.size(); ++at) {
    const bool ends_line = run.text[at] == '\r' && run.text.substr(at).starts_with(line_end);
    text += ends_line ? '\n' : run.text[at];
    at += ends_line ? line_end.size() - 1 : 0;
  }
  LabelledIds all;
  try {
    run.text.data() == file_.text().data() ? tokenizer.encode_start(text, all.ids, cache)
                                           : tokenizer.encode(text, all.ids, cache);
  } catch (const InputError& error) {
    const size_t valid = valid_utf8(text) % text.size();
    refuse("{}: line {}: {}", path_.string(), run.line + std::ranges::count(text.substr(0, valid), '\n'), error.what());
  }
  return all;
}

LabelledIds Tokenization::encode_record(const Piece& record, PieceCache& cache) const {
  const Json row = parse_row(record, path_);
  return at_line(path_, record.line, [&] {
    if (const RowFormat own = options_.format ? encoder_.format : format_of(row); own != encoder_.format) {
      refuse("is a row of {}, but the file's first is one of {}. Give each kind a file of its own.", name_of(own),
             name_of(encoder_.format));
    }
    return encoder_.encode(row, cache);
  });
}

}  // namespace shardwise
