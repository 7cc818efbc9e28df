#include "launch/inputs/special_tokens.h"

#include "data/tokenizer/tokenizer_config.h"

namespace shardwise {

SpecialTokens read_special_tokens(const DataSettings& data) {
  Json value = data.add_special_tokens.value_or(Json::array());
  if (data.eos_token.has_value()) {
    if (value.is_array()) value = {{"additional_special_tokens", value}};
    if (value.value("eos_token", *data.eos_token) != *data.eos_token)
      data.eos_token.entry().reject_beside(data.add_special_tokens.entry());
    value["eos_token"] = *data.eos_token;
  }
  SpecialTokens special;
  for (const char* role : special_token_roles) {
    if (value.contains(role)) special.texts.push_back(special.roles[role] = value[role]);
  }
  const Json others = value.is_object() ? value.value("additional_special_tokens", Json::array()) : value;
  special.texts.insert(special.texts.end(), others.begin(), others.end());
  return special;
}

void add_to_tokenizer_files(std::map<std::string, std::string>& files, const SpecialTokens& special,
                            const Tokenizer& tokenizer) {
  Json description = parse_json(files.at("tokenizer.json"), "tokenizer.json");
  Json config = parse_json(files.try_emplace("tokenizer_config.json", "{}").first->second, "tokenizer_config.json");
  Json& listed = description["added_tokens"];
  // Libraries number added tokens in the order in which they meet them. So list every token by its id, even a token
  // that only the other files name.
  std::map<int32_t, Json> entries;
  for (const Json& entry : listed) entries[entry.at("id")] = entry;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const AddedToken* token = tokenizer.added(id);
    if (token == nullptr || entries.contains(id)) continue;
    entries[id] = {{"id", id},
                   {"content", token->text},
                   {"special", !token->normalized},
                   {"normalized", token->normalized},
                   {"lstrip", token->strips_left},
                   {"rstrip", token->strips_right},
                   {"single_word", token->single_word}};
  }
  listed = Json::array();
  for (auto& [id, entry] : entries) {
    listed.push_back(entry);
    entry.erase("id");
    // llama.cpp's converter reads a SentencePiece model's added tokens from here, and not from tokenizer.json.
    if (config.contains("added_tokens_decoder") || files.contains("tokenizer.model"))
      config["added_tokens_decoder"].emplace(std::to_string(id), entry);
  }
  config.update(special.roles);
  files["tokenizer.json"] = json_text(description, /*indent=*/2);
  files["tokenizer_config.json"] = json_text(config, /*indent=*/2);
  if (!files.contains("special_tokens_map.json")) return;
  Json roles = parse_json(files["special_tokens_map.json"], "special_tokens_map.json");
  roles.update(special.roles);
  files["special_tokens_map.json"] = json_text(roles, /*indent=*/2);
}

}  // namespace shardwise
