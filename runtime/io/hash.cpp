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

uint64_t Hash::short_digest(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string hash_of(const SteadyFile& file, int64_t bytes, int64_t offset) {
  constexpr int64_t step = 1 << 20;
  Hash hash;
  for (int64_t first = 0; first < std::min(bytes, file.size() - offset); first += step)
    hash.add(file.read(offset + first, std::min(step, bytes - first)));
  return hash.digest();
}

std::string sampled_hash(const SteadyFile& file, int64_t offset, int64_t bytes) {
  const bool whole = bytes <= 64 << 20;
  const int64_t step = whole ? 1 << 20 : bytes / 64;
  Hash hash;
  for (int64_t first = 0; first < bytes; first += step)
    hash.add(file.read(offset + first, std::min(whole ? step : 16 << 10, bytes - first)));
  return hash.add(std::to_string(bytes)).digest();
}

}  // namespace shardwise
