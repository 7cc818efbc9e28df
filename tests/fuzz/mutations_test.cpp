#include <random>

#include "fuzz/parsers.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  const std::vector<std::string> words{"null", "[]", "{}",   "-1", "1e99", "\"\"",
                                       "true", "\\", "\xff", "\r", ",",    std::string(1, '\0')};
  for (auto changes = 1 + random() % 2; changes > 0 && !bytes.empty(); --changes) {
    const size_t at = random() % bytes.size();
    const size_t value = bytes.find(':', at);
    switch (random() % 5) {
      case 0: bytes[at] = static_cast<char>(random()); break;
      case 1: bytes.erase(at, random() % 4 == 0 ? bytes.size() : random() % 9); break;
      case 2: bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 30)); break;
      case 3: bytes.insert(at, words[random() % words.size()]); break;
      default:
        if (value != std::string::npos)
          bytes.replace(value + 1, bytes.find_first_of(",}", value) - value - 1, words[random() % 7]);
    }
  }
  return bytes;
}

}  // namespace

TEST_CASE("a damaged file of any kind is refused or read") {
  const Scratch scratch;
  std::mt19937 random(1);
  for (const Parser& parser : all_parsers(fixtures())) {
    INFO(parser.name);
    for (const std::string& seed : parser.seeds) CHECK_NOTHROW(parser.read(seed, scratch.path()));
    int refused = 0;
    for (int trial = 0; trial < 1500; ++trial) {
      const std::string bytes = mutated(parser.seeds[trial % parser.seeds.size()], random);
      INFO(bytes);
      refused += refusal_of([&] { parser.read(bytes, scratch.path()); }) == "(nothing was refused)" ? 0 : 1;
    }
    CHECK(refused > 50);
    CHECK(refused < 1500);
  }
}

}  // namespace shardwise
