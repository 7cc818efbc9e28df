// The commands tokenize and generate. Each is one process's work.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "launch/output/console.h"

namespace shardwise {

struct TokenizeRequest {
  std::string tokenizer{};
  std::string output{};
  std::vector<std::string> inputs{};
};

struct GenerateRequest {
  std::string model{};
  std::string prompt{};
  bool chat = false;
  int64_t max_new_tokens = 100;
  double temperature = 0;
  uint64_t seed = 42;
};

void tokenize_command(const TokenizeRequest& request, int threads, Console& console);
// Standard output gets the text alone: the prompt and its continuation, or with `chat` the answer.
void generate_command(const GenerateRequest& request, int threads);

}  // namespace shardwise
