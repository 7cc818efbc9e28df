#include "data/tokenizer/tokenizer_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "data/tokenizer/subwords.h"

namespace shardwise {
namespace {

constexpr const char* tokens_by_id = "added_tokens_decoder";
constexpr std::array list_names{"extra_special_tokens", "additional_special_tokens"};

// An entry is an object, or only a special token's text.
AddedToken read_added_token(const Json& entry, bool is_special) {
  if (entry.is_string()) return {entry};
  return {entry.at("content"), option_in(entry, "normalized", !option_in(entry, "special", is_special)),
          option_in(entry, "lstrip", false), option_in(entry, "rstrip", false), option_in(entry, "single_word", false)};
}

// The usual ones come first. A model may have further ones of its own, such as image_token.
std::vector<std::pair<std::string, AddedToken>> named_tokens(const Json& config) {
  std::vector<std::pair<std::string, AddedToken>> tokens;
  const auto add = [&](const std::string& name, const Json& entry) {
    if (entry.is_string() || entry.contains("content")) tokens.emplace_back(name, read_added_token(entry, true));
  };
  for (const char* name : special_token_roles) add(name, config.value(name, Json()));
  for (const Json& section : {config, config.value(list_names[0], Json())}) {
    for (const auto& item : section.items()) {
      if (item.key().ends_with("_token") && std::ranges::count(special_token_roles, item.key()) == 0)
        add(item.key(), item.value());
    }
  }
  return tokens;
}

std::vector<AddedToken> in_order_of_ids(const Json& entries) {
  std::map<int64_t, AddedToken> by_id;
  for (const auto& item : entries.items()) {
    int64_t id = 0;
    std::from_chars(item.key().data(), item.key().data() + item.key().size(), id);
    by_id[id] = read_added_token(item.value(), false);
  }
  std::vector<AddedToken> tokens;
  tokens.reserve(by_id.size());
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));
  return tokens;
}

}  // namespace

Json read_tokenizer_config(const Path& folder) {
  Json config = read_optional_json_object(folder / "tokenizer_config.json");
  // transformers reads the files below only for an old config, which does not list the added tokens itself.
  if (!config.contains(tokens_by_id)) {
    config.update(read_optional_json_object(folder / "special_tokens_map.json"));
    config["added_tokens.json"] = read_optional_json_object(folder / "added_tokens.json");
  }
  Json templates = Json::object();
  if (exists(folder / "chat_template.jinja")) templates["default"] = read_text(folder / "chat_template.jinja");
  if (const Path path = folder / "additional_chat_templates/tool_use.jinja"; exists(path))
    templates["tool_use"] = read_text(path);
  if (!templates.empty()) config["chat_template"] = templates;
  return config;
}

std::vector<AddedToken> added_tokens_in(const Json& listed, const Json& config) {
  std::vector<AddedToken> special;
  for (auto& [name, token] : named_tokens(config)) special.push_back(std::move(token));
  for (const char* name : list_names) {
    const Json list = config.value(name, Json());
    for (const Json& entry : list.is_array() ? list : Json::array()) special.push_back(read_added_token(entry, true));
  }

  std::vector<AddedToken> tokens;
  for (const Json& entry : listed) tokens.push_back(read_added_token(entry, false));
  std::ranges::move(in_order_of_ids(option_in(config, tokens_by_id, Json::object())), back_inserter(tokens));
  std::set<std::string> known;
  for (const AddedToken& token : tokens) known.insert(token.text);

  Json older = Json::object();
  for (const auto& [text, id] : option_in(config, "added_tokens.json", Json::object_t())) {
    older[json_text(id)] = {{"content", text}, {"special", std::ranges::count(special, text, &AddedToken::text) > 0}};
  }
  for (const std::vector<AddedToken>& further : {in_order_of_ids(older), special}) {
    std::ranges::copy_if(further, back_inserter(tokens),
                         [&](const AddedToken& token) { return known.insert(token.text).second; });
  }
  return tokens;
}

std::map<std::string, std::string> special_tokens_in(const Json& config) {
  std::map<std::string, std::string> texts;
  for (const auto& [name, token] : named_tokens(config)) texts[name] = token.text;
  return texts;
}

std::map<std::string, std::string> chat_templates_in(const Json& config) {
  std::map<std::string, std::string> sources;
  const Json stated = config.value("chat_template", Json());
  for (const auto& item : stated.items()) {
    const Json& entry = item.value();
    if (entry.is_string()) sources[stated.is_string() ? "default" : item.key()] = entry;
    if (entry.is_object() && entry.value("name", Json()).is_string() && entry.value("template", Json()).is_string())
      sources[entry["name"]] = entry["template"];
  }
  return sources;
}

}  // namespace shardwise
