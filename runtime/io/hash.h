// A 128-bit digest of whatever is added to it (XXH3). It tells accidents apart, and is no defence against forgery.
#pragma once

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

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// Hashes a file, or its first `bytes`.
std::string hash_of(const SteadyFile& file, int64_t bytes = INT64_MAX);
// Hashes a part of a file: all of it up to 64 MiB, and beyond that its size and 64 stretches of 16 KiB.
std::string sampled_hash(const SteadyFile& file, int64_t offset, int64_t bytes);

}  // namespace shardwise
