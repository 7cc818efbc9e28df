#include "runtime/io/hash.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>

namespace shardwise {

Hash::Hash() : state_(XXH3_createState(), XXH3_freeState) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

Hash& Hash::add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Hash::digest() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string hash_of(const File& file) {
  Hash hash;
  std::string part;
  for (int64_t first = 0, size = file.size(); first < size; first += std::ssize(part)) {
    part.resize(std::min<int64_t>(1 << 20, size - first));
    file.read_at(first, std::as_writable_bytes(std::span(part)));
    hash.add(part);
  }
  return hash.digest();
}

std::string sampled_hash(const MappedFile& file, std::string_view bytes) {
  const bool whole = bytes.size() <= 64 << 20;
  const size_t step = whole ? 1 << 20 : bytes.size() / 64;
  Hash hash;
  for (size_t first = 0; first < bytes.size(); first += step) {
    const std::string_view part = bytes.substr(first, whole ? step : 16 << 10);
    hash.add(part);
    file.release(part);
  }
  return hash.add(std::to_string(bytes.size())).digest();
}

}  // namespace shardwise
