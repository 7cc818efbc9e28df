#include "models/hf/text_files.h"

#include <algorithm>
#include <array>

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int64_t largest_tokenizer_file = 256 << 20;
constexpr std::array vocabulary_files{"tokenizer.json",  "vocab.json",   "vocab.txt",
                                      "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"};
constexpr std::array companion_files{"merges.txt", "tokenizer_config.json", "special_tokens_map.json",
                                     "added_tokens.json", "chat_template.jinja"};

// A model that also reads images may have them only in its text model's config.
Json stated_end_tokens(const Json& config) {
  for (const char* key : {"/eos_token_id", "/text_config/eos_token_id"}) {
    if (const Json::json_pointer place(key); config.contains(place) && !config[place].is_null()) return config[place];
  }
  return {};
}

void set_token_key(const Path& file, const char* key, const Json& value) {
  Json config = read_optional_json_object(file);
  if (config.value(key, Json()) == value) return;
  config[key] = value;
  if (config.contains("text_config") && config["text_config"].contains(key)) config["text_config"][key] = value;
  config.erase("_from_model_config");  // or transformers may take the model's config instead
  write_json(file, config);
}

}  // namespace

bool has_tokenizer(const Path& folder) {
  return std::ranges::any_of(vocabulary_files, [&](const char* name) { return exists(folder / name); });
}

std::map<std::string, std::string> read_tokenizer_files(const Path& folder) {
  std::map<std::string, std::string> files;
  const auto read_if_there = [&](const char* name) {
    if (exists(folder / name)) files[name] = read_file(folder / name, largest_tokenizer_file);
  };
  std::ranges::for_each(vocabulary_files, read_if_there);
  std::ranges::for_each(companion_files, read_if_there);
  return files;
}

std::vector<int32_t> end_tokens_in(const Path& file) {
  std::vector<int32_t> tokens;
  if (!exists(file)) return tokens;
  // A single value is walked as a list of one, and null as an empty one.
  for (const Json& value : stated_end_tokens(read_json_object(file))) {
    const int64_t id = as_integer(value).value_or(-1);
    if (id < 0 || id > INT32_MAX) refuse("{}: eos_token_id has {}, which is no id.", file.string(), shown(value));
    tokens.push_back(static_cast<int32_t>(id));
  }
  return tokens;
}

void declare_end_token(const Path& folder, int32_t token, bool keeps_others) {
  const Path config = folder / "config.json";
  const Path generation = folder / generation_config_name;
  const std::vector<int32_t> in_config = keeps_others ? end_tokens_in(config) : std::vector<int32_t>{};
  std::vector<int32_t> in_generation = keeps_others ? end_tokens_in(generation) : std::vector<int32_t>{};
  if (in_generation.empty()) in_generation = in_config;
  const auto with_token = [&](std::vector<int32_t> tokens) {
    tokens.insert(tokens.begin(), token);
    return tokens.size() > 1 ? Json(tokens) : Json(token);
  };
  // Converters expect a single id in config.json where there was one, and generation goes by the other file.
  if (std::ranges::count(in_config, token) == 0)
    set_token_key(config, "eos_token_id", in_config.size() > 1 ? with_token(in_config) : Json(token));
  if (std::ranges::count(in_generation, token) == 0 && (exists(generation) || !in_generation.empty()))
    set_token_key(generation, "eos_token_id", with_token(in_generation));
}

void declare_start_token(const Path& folder, std::optional<int32_t> token) {
  for (const Path& file : {folder / "config.json", folder / generation_config_name}) {
    if (!exists(file) ||
        (file.filename() == generation_config_name && !read_json_object(file).contains("bos_token_id")))
      continue;
    set_token_key(file, "bos_token_id", token ? Json(*token) : Json());
  }
}

}  // namespace shardwise
