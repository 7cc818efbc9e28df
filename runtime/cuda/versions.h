// The version numbers of NVIDIA's libraries, as people write them.
#pragma once

#include <fmt/format.h>

#include <string>

namespace shardwise::cuda {

// 91900 is "9.19.0".
inline std::string library_version(size_t number) {
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

}  // namespace shardwise::cuda
