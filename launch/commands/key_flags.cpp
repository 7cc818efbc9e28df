#include "launch/commands/key_flags.h"

#include <algorithm>
#include <array>
#include <span>

#include "launch/config/keys.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::string flag_name(const std::string& word) { return word.substr(0, word.find('=')); }

// Names that translate() reads, and that the table of keys does not list.
constexpr std::array older_key_names{"evaluation_strategy", "max_seq_length"};

bool names_setting(const std::string& key) {
  return known_keys().contains(key) || is_section(key) || is_model_override(key) ||
         std::ranges::count(older_key_names, key) > 0;
}

// As TRL's parser reads them.
std::string as_json_word(const std::string& word) {
  if (word == "True" || word == "False") return lowercase(word);
  return word == "None" ? "null" : word;
}

bool key_takes(const std::string& key, const Json& value) {
  const auto known = known_keys().find(known_keys().contains(key) ? key : key + ".enabled");
  return known != known_keys().end() && known->second.canonical(value).has_value();
}

bool looks_like_config(const std::string& word) {
  const std::string ending = lowercase_extension(word);
  return ending == ".json" || ending == ".yaml" || ending == ".yml";
}

// Takes the flag's value from the start of `words`: none for a switch, one word, or the members of a list.
std::string take_value(const std::string& key, std::span<const std::string>& words) {
  const auto is_value = [&](size_t index) { return index < words.size() && !words[index].starts_with("--"); };
  if (key_takes(key, true) && (!is_value(0) || looks_like_config(words[0]))) return "true";
  if (!is_value(0)) refuse("--{} needs a value.", key);
  Json list = Json::array({parse_json_or_text(words[0], "--" + key)});
  while (is_value(list.size()) && !looks_like_config(words[list.size()]))
    list.push_back(parse_json_or_text(words[list.size()], "--" + key));
  const size_t count = list.size() > 1 && key_takes(key, list) && !key_takes(key, true) ? list.size() : 1;
  const std::string first = words[0];
  words = words.subspan(count);
  if (count == 1 && !key_takes(key, list[0]) && key_takes(key, Json::array({list[0]})))
    return json_text(Json::array({list[0]}));
  return count > 1 ? json_text(list) : as_json_word(first);
}

}  // namespace

std::vector<std::string> with_keys_as_assignments(const std::vector<std::string>& arguments,
                                                  const std::vector<std::string>& options) {
  std::vector<std::string> all;
  for (std::span rest(arguments); !rest.empty();) {
    const std::string word = rest.front();
    rest = rest.subspan(1);
    if (word == "--") {
      all.push_back(word);
      all.insert(all.end(), rest.begin(), rest.end());
      break;
    }
    const std::string flag = flag_name(word);
    std::string key = flag.starts_with("--") && std::ranges::count(options, flag) == 0 ? flag.substr(2) : "";
    std::ranges::replace(key, '-', '_');
    if (key == "config") {  // TRL names its file so.
      if (word != flag) all.push_back(word.substr(flag.size() + 1));
    } else if (!key.empty() && names_setting(key)) {
      all.push_back(fmt::format("--set={}={}", key,
                                word != flag ? as_json_word(word.substr(flag.size() + 1)) : take_value(key, rest)));
    } else {
      all.push_back(word);
    }
  }
  return all;
}

void check_flags(const std::vector<std::string>& arguments, std::vector<std::string> options, bool takes_keys) {
  for (const std::string& word : arguments) {
    const std::string flag = flag_name(word);
    if (word == "--") return;
    if (!flag.starts_with("--") || std::ranges::count(options, flag) > 0) continue;
    for (const auto& [key, rule] : known_keys()) {
      if (takes_keys && rule.role != Role::inert) options.push_back("--" + key);
    }
    refuse("{} is no option of this command{}.{}", flag, takes_keys ? ", and no key of a config" : "",
           did_you_mean(flag, options));
  }
}

}  // namespace shardwise
