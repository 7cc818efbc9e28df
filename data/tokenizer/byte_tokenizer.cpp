#include "data/tokenizer/byte_tokenizer.h"

#include <algorithm>
#include <string>
#include <vector>

#include "data/tokenizer/bpe.h"

namespace shardwise {

void write_byte_tokenizer(const Path& folder, std::optional<int32_t> end_token, int64_t context) {
  const std::vector<std::string> symbols = byte_symbols();
  Json vocabulary = Json::object();
  for (size_t byte = 0; byte < symbols.size(); ++byte) vocabulary[symbols[byte]] = byte;
  Json added = Json::array();
  Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"model_max_length", context}};
  if (end_token && *end_token >= 256) {
    const std::string end = byte_end_text;
    vocabulary[end] = *end_token;
    settings["eos_token"] = end;
    added.push_back({{"id", *end_token},
                     {"content", end},
                     {"special", true},
                     {"normalized", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"single_word", false}});
  }
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  write_json(folder / "tokenizer.json",
             {{"version", "1.0"},
              {"added_tokens", added},
              {"pre_tokenizer", byte_level},
              {"decoder", byte_level},
              {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}});
  write_json(folder / "tokenizer_config.json", settings);
}

bool has_byte_tokenizer(const Path& folder) {
  const Path path = folder / "tokenizer.json";
  constexpr uintmax_t larger_than_ours = 1 << 16;
  if (!exists(path) || file_size(path) > larger_than_ours) return false;
  Json model = read_json_object(path)["model"];
  if (!model.is_object() || !model["merges"].empty() || !model["vocab"].is_object()) return false;
  int byte = 0;
  return std::ranges::all_of(byte_symbols(),
                             [&](const std::string& symbol) { return model["vocab"][symbol] == byte++; });
}

}  // namespace shardwise
