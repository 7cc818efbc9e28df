// Tokenised files, kept under a name that follows from their content and their tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "data/files/options.h"

namespace shardwise {

// $SHARDWISE_CACHE, else shardwise/ in the user's cache folder, else a folder of the user's own among the temporary
// files.
Path default_cache();

// Hashes all of a file's bytes. The answer is kept in the cache until the file is touched.
std::string content_hash(const Path& path, const Path& cache);

// A stream is its ids. A row is pairs of an id and a label, and has an entry in an index that follows them all.
class CachedFile {
 public:
  struct Row {
    int64_t first;  // token
    int32_t tokens;
    int32_t targets;  // after the first token
  };

  // Tokenises the file unless that has been done. Of processes that ask at once, one does it.
  CachedFile(const Path& source, const DataOptions& options);

  const Path& source() const { return source_; }
  const MappedFile& file() const { return *file_; }
  // The name in the cache, which is the same whenever the ids are.
  const std::string& key() const { return key_; }
  std::optional<RowFormat> format() const { return format_; }
  int64_t token_bytes() const { return header_.token_bytes; }
  std::string_view tokens() const;
  int64_t rows() const { return header_.rows; }
  std::string_view index() const;
  Row row(int64_t number) const;

 private:
  struct Header {
    int64_t token_bytes;
    int64_t tokens;
    int64_t rows;
  };

  bool open(const Path& path);
  static void write(const Path& path, class Tokenization& tokenization);

  Path source_;
  std::string key_;
  std::optional<RowFormat> format_;
  std::unique_ptr<MappedFile> file_;
  Header header_{};
};

}  // namespace shardwise
