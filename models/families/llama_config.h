// The config.json of the Llama family, with transformers' defaults for each model_type.
#pragma once

#include <string>

#include "models/families/llama.h"
#include "models/hf/config_file.h"

namespace shardwise {

struct LlamaReading {
  LlamaConfig config{};
  std::string family{};  // for people
  int64_t context = 0;
};

// `type` is llama, mistral, qwen2 or qwen3. Refuses a key that asks for other maths.
LlamaReading read_llama_config(ConfigFile& file, const std::string& type);

}  // namespace shardwise
