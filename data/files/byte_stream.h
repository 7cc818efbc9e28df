// A file's content from start to end, decompressed on the way.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/io/steady_file.h"

namespace shardwise {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // The next piece, which is empty only at the end.
  virtual std::string next() = 0;
  // How much of the file has been passed, from 0 to 1.
  virtual double progress() const = 0;
};

// gzip and zstd are known by their first bytes. One that is damaged or cut short is refused when the fault is reached.
std::unique_ptr<ByteStream> open_bytes(const SteadyFile& file);

// The ending of a file's name in lower case, before any ending for compression: ".jsonl" for "a.JSONL.gz".
std::string content_extension(const Path& path);

}  // namespace shardwise
