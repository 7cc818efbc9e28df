// Tokenised files, kept under a name that follows from their content and their tokenizer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/files/options.h"
#include "runtime/io/hash.h"

namespace shardwise {

// Its parts are a header, the tokens, a Row for each row, the place of each row's first target, a hash of each row's
// ids, the notes as JSON, and a checksum. A stream's token is an id, and a row's is an id with its label. A stream has
// no Row, but it has the hashes of the rows of text that it was made of. For a ScoredSample, the place at which its
// first row ends stands for that of its first target.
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
  const DataNotes& notes() const { return notes_; }
  int64_t token_bytes() const { return header_.token_bytes; }
  int64_t rows() const { return header_.rows; }
  Part tokens() const { return {sizeof(Header), header_.tokens * header_.token_bytes}; }
  Part index() const { return {tokens().offset + tokens().bytes, header_.rows * int64_t{sizeof(Row)}}; }

  std::vector<Row> read_rows(int64_t first, int64_t count) const;
  std::vector<int32_t> read_first_targets(int64_t first, int64_t count) const;
  void visit_hashes(const std::function<void(int64_t row, uint64_t hash)>& visit) const;
  std::string digest_of(Part part, Coverage coverage) const;
  [[noreturn]] void refuse_as_damaged() const;

 private:
  struct Header {
    int64_t token_bytes;
    int64_t tokens;
    int64_t rows;
    int64_t hashes;
  };

  Part hashes() const {
    return {index().offset + index().bytes + rows() * int64_t{sizeof(int32_t)},
            header_.hashes * int64_t{sizeof(uint64_t)}};
  }
  bool open(const Path& path, const DataOptions& options);
  static void write(const NewFile& file, const class Tokenization& tokenization);

  Path source_;
  Path cache_;
  std::optional<RowFormat> format_;
  std::optional<SteadyFile> file_;
  Header header_{};
  DataNotes notes_;
};

}  // namespace shardwise
