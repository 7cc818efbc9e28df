#include "data/tokenizer/byte_tokenizer.h"

#include <string>

#include "data/tokenizer/unicode.h"

namespace shardwise {
namespace {

Json byte_vocabulary() {
  Json vocabulary = Json::object();
  for (int byte = 0; byte < 256; ++byte) vocabulary[spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  return vocabulary;
}

}  // namespace

void write_byte_tokenizer(const Path& folder, std::optional<int32_t> end_token, int64_t context) {
  Json vocabulary = byte_vocabulary();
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

bool is_byte_tokenizer(const Json& description) {
  const Json& model = description.at("model");
  if (model.at("vocab").size() > 257 || !model.at("vocab").is_object()) return false;
  Json vocabulary = model.at("vocab");
  vocabulary.erase(byte_end_text);
  const Json steps = description.value("pre_tokenizer", Json());
  return vocabulary == byte_vocabulary() && model.value("merges", Json()).empty() &&
         description.value("normalizer", Json()).is_null() && steps.is_object() &&
         steps.value("add_prefix_space", Json()) == false;
}

}  // namespace shardwise
