// Turns a file of text or of rows into ids, on several threads and in bounded memory.
#pragma once

#include <functional>
#include <optional>

#include "data/files/options.h"
#include "data/files/text_file.h"

namespace shardwise {

class Tokenization {
 public:
  // Looks at the first row, and loads the tokenizer and the chat template if that needs them.
  Tokenization(const Path& path, const DataOptions& options);

  const SteadyFile& source() const { return source_; }
  // None for plain text.
  std::optional<RowFormat> format() const { return format_; }
  // Ids that join others in a stream, as against rows that are samples.
  bool is_stream() const { return !format_ || (format_ == RowFormat::text && options_.rules.joins_text); }
  // Whether every id fits 16 bits.
  bool is_narrow() const { return is_stream() && encoder_.tokenizer->size() <= 1 << 16; }
  // All but the file's content that the ids depend on.
  std::string fingerprint() const;

  // `take` gets samples, or runs of a stream, in the file's order.
  DataNotes run(const std::function<void(const LabelledIds&)>& take) const;

 private:
  DataNotes run_on_text(const TextFile& file, const std::function<void(const LabelledIds&)>& take) const;
  LabelledIds encode_run(const Piece& run, std::string_view line_end, WordCache& words) const;
  void report_progress(double progress) const;

  Path path_;
  const DataOptions& options_;
  SteadyFile source_;
  std::optional<TextFile> text_;  // none for Parquet and Arrow
  std::optional<RowFormat> format_;
  RowEncoder encoder_;
};

bool has_json_extension(const Path& path);
// Whether a file is a table or JSON rows: if its ending says so, or if the options state a format or columns and it
// starts as JSON rows do.
bool holds_records(const Path& path, const DataOptions& options);
// The format of such a file's first row, unless the options state one. None if it has no row.
std::optional<RowFormat> first_format(const Path& path, const DataOptions& options);

}  // namespace shardwise
