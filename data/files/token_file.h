// A file as a run of token ids.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "data/files/cache.h"
#include "data/files/llmc.h"

namespace shardwise {

class TokenFile {
 public:
  enum class Format : uint8_t { text, json_text, table_text, bare, llmc, megatron };

  // An llm.c shard is known by its header, and other ids by the ending .bin. Anything else is tokenised.
  TokenFile(const Path& path, const DataOptions& options);

  Format format() const { return format_; }
  bool has_text() const { return format_ <= Format::table_text; }
  int64_t count() const { return bytes_ / width_; }
  // Whether an id can lie outside the vocabulary at all.
  bool can_exceed_vocabulary() const { return vocabulary_ < possible_ids_; }
  std::string fingerprint(Coverage coverage) const;
  // Null for a file of ids.
  const CachedFile* cached() const { return cached_ ? &*cached_ : nullptr; }

  // Refuses an id outside the vocabulary.
  void read(int64_t first, std::span<int32_t> ids) const;

 private:
  void open_llmc(const LlmcHeader& header);
  void open_megatron(const Path& index);
  void open_bare();
  void open_text(const DataOptions& options);

  Path path_;
  Path cache_;
  std::optional<CachedFile> cached_;
  SteadyFile file_;
  int64_t vocabulary_;
  Format format_ = Format::text;
  int64_t offset_ = 0;  // of the ids in the file
  int64_t bytes_;
  int64_t width_ = 2;
  bool is_signed_ = false;
  int64_t possible_ids_ = INT64_MAX;
};

}  // namespace shardwise
