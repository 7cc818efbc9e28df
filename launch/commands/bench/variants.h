// The variants of a config that `bench` compares: one for each combination of the values that --set lists.
#pragma once

#include <string>
#include <vector>

namespace shardwise {

constexpr size_t most_variants = 1000;

struct Variant {
  std::vector<std::string> assignments{};  // all of --set, each with a single value
  std::vector<std::string> values{};       // of the keys that vary, as they were written
};

struct Variants {
  std::vector<std::string> keys{};  // that vary. The first one changes slowest
  std::vector<Variant> all{};
};

// Commas separate the values of a key, except within JSON: `1,all` and `[],[22,23]` are two values each.
Variants expand_assignments(const std::vector<std::string>& assignments);

}  // namespace shardwise
