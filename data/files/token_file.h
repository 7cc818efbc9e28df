// A memory-mapped file as a run of token ids, and the writing of one.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/options.h"
#include "runtime/io/file.h"
#include "runtime/io/hash.h"

namespace shardwise {

class TokenFile {
 public:
  enum class Format : uint8_t { text, json_text, bare, llmc, megatron };

  // An llm.c shard is known by its header, and other ids by the ending .bin. Anything else is tokenised.
  TokenFile(const Path& path, const DataOptions& options);

  Format format() const { return format_; }
  bool has_text() const { return format_ == Format::text || format_ == Format::json_text; }
  int64_t count() const { return std::ssize(data_) / width_; }
  // Whether an id can lie outside the vocabulary at all.
  bool can_exceed_vocabulary() const { return vocabulary_ < possible_ids_; }
  std::string fingerprint() const { return sampled_hash(file_, data_); }

  // Refuses an id outside the vocabulary.
  void read(int64_t first, std::span<int32_t> ids) const;

 private:
  void open_llmc();
  void open_megatron(const Path& index);
  void open_bare();
  void open_text(const DataOptions& options);

  Path path_;
  MappedFile file_;
  int64_t vocabulary_;
  Format format_ = Format::text;
  std::string_view data_;
  int64_t width_ = 2;
  bool is_signed_ = false;
  int64_t possible_ids_ = INT64_MAX;
};

// Tokenises files of text, or of rows of text, into one llm.c shard. Returns its number of tokens.
int64_t write_shard(const Path& output, const std::vector<Path>& inputs, const DataOptions& options);

}  // namespace shardwise
