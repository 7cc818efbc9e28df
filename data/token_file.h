// A memory-mapped file as a run of token ids: an llm.c shard, bare uint16 ids, or text as bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "data/dataset.h"

namespace shardwise {

class TokenFile {
 public:
  enum class Format : uint8_t { text, bare, llmc };

  // An llm.c shard is known by its header, bare ids by the ending .bin, and anything else must be text.
  TokenFile(const Path& path, const DataOptions& options);

  Format format() const { return format_; }
  const Path& path() const { return file_.path(); }
  int64_t count() const { return stored() + (end_token_ ? 1 : 0); }
  // Whether its width lets an id lie outside the vocabulary at all.
  bool can_exceed_vocabulary() const { return vocabulary_ < int64_t{1} << (8 * width_); }

  // Refuses an id outside the vocabulary.
  void read(int64_t first, std::span<int32_t> ids) const;

 private:
  int64_t stored() const { return std::ssize(data_) / width_; }
  void open_llmc();
  void open_bare();
  void open_text(const DataOptions& options);

  MappedFile file_;
  int64_t vocabulary_;
  Format format_ = Format::text;
  std::string_view data_;
  int64_t width_ = 1;
  std::optional<int32_t> end_token_;
};

}  // namespace shardwise
