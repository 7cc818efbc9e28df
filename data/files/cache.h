// Tokenised files, kept under a name that follows from their content and their tokenizer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/files/options.h"

namespace shardwise {

// $SHARDWISE_CACHE, else shardwise/ in the user's cache folder, else a folder of the user's own among the temporary
// files.
Path default_cache();

// Hashes all of a file's bytes. The answer is kept in the cache until the file is touched.
std::string content_hash(const SteadyFile& file, const Path& cache);

// Its parts are a header, the tokens, a Row for each row, the place of each row's first target, the notes as JSON, and
// a checksum. A stream's token is an id, and a row's is an id with its label.
class CachedFile {
 public:
  struct Row {
    int64_t first;  // token
    int32_t tokens;
    int32_t targets;  // after the first token
  };
  struct Part {
    int64_t offset;
    int64_t bytes;
  };
  static constexpr int32_t never = INT32_MAX;  // the first target of a row that has none

  // Tokenises the file unless that has been done. Of processes that ask at once, one does it.
  CachedFile(const Path& source, const DataOptions& options);

  const Path& source() const { return source_; }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor sets it
  const SteadyFile& file() const { return *file_; }
  std::optional<RowFormat> format() const { return format_; }
  int64_t token_bytes() const { return header_.token_bytes; }
  int64_t rows() const { return header_.rows; }
  Part tokens() const { return {sizeof(Header), header_.tokens * header_.token_bytes}; }
  Part index() const { return {tokens().offset + tokens().bytes, header_.rows * int64_t{sizeof(Row)}}; }

  std::vector<Row> read_rows(int64_t first, int64_t count) const;
  std::vector<int32_t> read_first_targets(int64_t first, int64_t count) const;
  [[noreturn]] void refuse_as_damaged() const;

 private:
  struct Header {
    int64_t token_bytes;
    int64_t tokens;
    int64_t rows;
  };

  bool open(const Path& path, const DataOptions& options);
  static void write(const NewFile& file, const class Tokenization& tokenization);

  Path source_;
  std::optional<RowFormat> format_;
  std::optional<SteadyFile> file_;
  Header header_{};
};

}  // namespace shardwise
