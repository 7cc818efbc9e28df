// A 128-bit digest of whatever is added to it (XXH3). It tells accidents apart, and is no defence against forgery.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/io/steady_file.h"

struct XXH3_state_s;

namespace shardwise {

class Hash {
 public:
  Hash();

  Hash& add(std::string_view bytes);
  // 32 hexadecimal digits.
  std::string digest() const;
  // A digest of 64 bits, in one call.
  static uint64_t short_digest(std::string_view bytes);

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// How much of a large input a digest stands for. Checkpoints of earlier releases have sampled digests.
enum class Coverage : uint8_t { sampled, whole };

// Hashes a file, or `bytes` of it from `offset` on.
std::string hash_of(const SteadyFile& file, int64_t bytes = INT64_MAX, int64_t offset = 0);
// Hashes a part of a file: all of it up to 64 MiB, and beyond that its size and 64 stretches of 16 KiB.
std::string sampled_hash(const SteadyFile& file, int64_t offset, int64_t bytes);

}  // namespace shardwise
