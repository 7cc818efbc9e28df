// A 128-bit digest of whatever is added to it (XXH3). It tells accidents apart, and is no defence against forgery.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "runtime/io/file.h"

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

std::string hash_of(const File& file);

}  // namespace shardwise
