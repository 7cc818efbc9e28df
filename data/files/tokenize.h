// Turns a file of text or of JSON rows into ids, on several threads and in bounded memory.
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

  // None for plain text.
  std::optional<RowFormat> format() const { return format_; }
  // Ids that join others in a stream, as against rows that are samples.
  bool is_stream() const { return format_.value_or(RowFormat::text) == RowFormat::text; }
  // Whether every id fits 16 bits.
  bool is_narrow() const { return is_stream() && encoder_.tokenizer->size() <= 1 << 16; }
  // All but the file's content that the ids depend on.
  std::string fingerprint() const;

  // `take` gets rows, or runs of a stream, in the file's order.
  void run(const std::function<void(const LabelledIds&)>& take);

 private:
  LabelledIds encode_run(const Piece& run, std::string_view line_end, PieceCache& cache) const;
  LabelledIds encode_record(const Piece& record, PieceCache& cache) const;

  Path path_;
  const DataOptions& options_;
  TextFile file_;
  std::optional<RowFormat> format_;
  RowEncoder encoder_;
};

// Judges by the file's extension.
bool is_json(const Path& path);
// The format of a JSON file's first row, unless the options state one.
RowFormat first_format(std::string_view text, const Path& path, const DataOptions& options);

}  // namespace shardwise
