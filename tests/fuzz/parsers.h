// Every reader of users' files behind one call, for libFuzzer and for the seeded test of mutations.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/file.h"

namespace shardwise {

struct Parser {
  const char* name;
  // Reads the bytes, and uses what came of them. It may throw InputError and nothing else.
  void (*read)(const std::string& bytes, const Path& scratch);
  std::vector<std::string> seeds;  // that it accepts
};

std::vector<Parser> all_parsers(const Path& fixtures);

}  // namespace shardwise
