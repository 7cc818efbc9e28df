// The token shards of llm.c: 256 uint32 of header, and then the ids.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/io/steady_file.h"

namespace shardwise {

struct LlmcHeader {
  static constexpr uint32_t magic_16 = 20240520;  // for uint16 ids
  static constexpr uint32_t magic_32 = 20240801;

  // What a file that is too short lacks is zero.
  static LlmcHeader of(const SteadyFile& file) {
    LlmcHeader header;
    file.read_at(0, std::as_writable_bytes(std::span(&header, 1)).first(std::min<size_t>(sizeof(header), file.size())));
    return header;
  }

  bool is_llmc() const { return magic == magic_16 || magic == magic_32; }
  int64_t width() const { return magic == magic_16 ? 2 : 4; }
  uint32_t known_version() const { return magic == magic_16 ? 1 : 7; }

  uint32_t magic = 0;
  uint32_t version = 0;
  uint32_t tokens = 0;
  std::array<uint32_t, 253> unused{};
};

// Whether a file holds ids and no text: an llm.c shard is known by its header, and other ids by the ending .bin.
inline bool holds_ids(const Path& path) {
  return lowercase_extension(path) == ".bin" || LlmcHeader::of(SteadyFile(path)).is_llmc();
}

}  // namespace shardwise
