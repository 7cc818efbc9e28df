// libFuzzer's target. An input's first byte chooses the parser, and the seeds are written into the corpus folder.
#include <unistd.h>

#include <fstream>

#include "fuzz/parsers.h"
#include "runtime/error.h"

namespace {

using namespace shardwise;

struct Target {
  Target() { create_directories(scratch); }
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;
  ~Target() {
    std::error_code ignored;
    remove_all(scratch, ignored);
  }

  Path scratch = std::filesystem::temp_directory_path() / fmt::format("shardwise-fuzz-{}", ::getpid());
  std::vector<Parser> parsers = all_parsers(FIXTURES);
};

const Target& target() {
  static const Target one;
  return one;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const Path corpus = (*arguments)[*count - 1];
  for (size_t index = 0; index < target().parsers.size() && is_directory(corpus); ++index) {
    const Parser& parser = target().parsers[index];
    for (size_t seed = 0; seed < parser.seeds.size(); ++seed) {
      std::ofstream(corpus / fmt::format("{}-{}", parser.name, seed)) << static_cast<char>(index) << parser.seeds[seed];
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  try {
    target().parsers[data[0] % target().parsers.size()].read({data + 1, data + size}, target().scratch);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
