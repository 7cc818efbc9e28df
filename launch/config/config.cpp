#include "launch/config/config.h"

#include <algorithm>

#include "launch/config/hjson.h"
#include "launch/config/old_spellings.h"
#include "launch/config/shipped.h"
#include "launch/config/trainer_names.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

template <class Map>
bool has_keys_below(const Map& map, const std::string& section) {
  const auto next = map.lower_bound(section + ".");
  return next != map.end() && next->first.starts_with(section + ".");
}

bool is_section(const std::string& key) { return key.empty() || has_keys_below(known_keys(), key); }
bool is_model_key(const std::string& key) { return key.starts_with("model.") && !known_keys().contains(key); }
std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

// Suggests a close spelling within the key's own section, or else the one known key of that name in another.
std::string suggestion(const std::string& key) {
  const std::string section = key.substr(0, key.rfind('.') + 1);
  std::set<std::string> neighbours;
  std::vector<std::string> namesakes;
  for (const auto& [known, rule] : known_keys()) {
    if (last_part(known) == last_part(key)) namesakes.push_back(known);
    if (known.starts_with(section))
      neighbours.insert(known.substr(section.size(), known.find('.', section.size()) - section.size()));
  }
  if (namesakes.size() == 1) return fmt::format(" Did you mean {}?", namesakes.front());
  return did_you_mean(last_part(key), {neighbours.begin(), neighbours.end()}, section);
}

// Turns key.path=value into the config that says the same.
Json parse_assignment(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) refuse("--set {}: must have the form key.path=value.", assignment);
  const std::string text = assignment.substr(equals + 1);
  Json value = parse_json_or_text(text, "--set " + assignment.substr(0, equals));
  std::string key = assignment.substr(0, equals);
  // A folder may well be called 2024.
  if (const auto known = known_keys().find(key); value.is_number() && known != known_keys().end() &&
                                                 !known->second.canonical(value) && known->second.canonical(text))
    value = text;
  for (size_t dot = key.rfind('.'); dot != std::string::npos; dot = key.rfind('.')) {
    value = Json::object({{key.substr(dot + 1), std::move(value)}});
    key.resize(dot);
  }
  return Json::object({{key, std::move(value)}});
}

Json read_config_file(const std::string& file) {
  if (const std::optional<std::string_view> text = shipped_config_text(file)) return parse_json(*text, file);
  const std::string extension = lowercase_extension(file);
  try {
    return with_new_spellings(read_json_object(file, parse_hjson), file);
  } catch (const InputError&) {
    if ((extension != ".yaml" && extension != ".yml") || !exists(Path(file))) throw;
  }
  refuse(
      "{}: shardwise reads JSON, not YAML. The keys can stay as they are. Convert the file with PyYAML:\n"
      "python3 -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout, indent=2)' < IN.yaml > "
      "OUT.json",
      file);
}

}  // namespace

Config::Config(const std::vector<std::string>& files, const std::vector<std::string>& assignments) : files_(files) {
  std::vector<Entry> layers;
  layers.reserve(files.size());
  for (const std::string& file : files) layers.push_back({read_config_file(file), file});
  const auto lay_assignments = [&] {
    for (const std::string& assignment : assignments)
      lay("", with_new_spellings(parse_assignment(assignment), "--set"), "--set");
  };
  for (const Entry& layer : layers) lay("", layer.value, layer.origin);
  lay_assignments();
  if (const Json deepspeed = peek<Json>("deepspeed").value_or(Json()); deepspeed.is_string() || deepspeed.is_object()) {
    lay_beneath({deepspeed, origin("deepspeed")}, layers);
    lay_assignments();
  }
  check();
  apply_trainer_names(*this);
}

// Lays the files anew, over the DeepSpeed config that they name. As in the Trainer, they may only fill in what that
// leaves open.
void Config::lay_beneath(const Entry& deepspeed, const std::vector<Entry>& files) {
  const std::string path = deepspeed.value.is_string() ? with_home_expanded(deepspeed.value) : "";
  if (deepspeed.value.is_string() && !exists(Path(path))) reject("deepspeed", "there is no such file.");
  entries_.clear();
  lay("", path.empty() ? with_new_spellings(deepspeed.value, deepspeed.origin) : read_config_file(path),
      path.empty() ? deepspeed.origin + ", in deepspeed" : path);
  const std::map<std::string, Entry> beneath = entries_;
  for (const char* key : {"bf16.enabled", "fp16.enabled"}) {
    if (is_auto(key)) entries_[key].value = false;  // the Trainer's default, and not the device's best
  }
  for (const Entry& file : files) lay("", file.value, file.origin);
  for (const auto& [key, entry] : beneath) {
    if (entry.value == "auto" || peek<Json>(key).value_or(entry.value) == entry.value) continue;
    refuse(R"({}, but in {} it is {}. Make them agree, or set it to "auto" there.)", statement_of(key), entry.origin,
           shown(entry.value));
  }
}

void Config::fill(const std::string& key, const Json& value, const std::string& spelling) {
  if (peek<Json>(key).value_or(value) != value) reject_both(spelling, key);
  entries_[key] = {value, origin(spelling), spelling};
  note_use(spelling);
}

Config Config::from_values(const Json& values, const std::string& origin) {
  Config config;
  config.files_ = {origin};
  config.lay("", values, origin);
  config.check();
  apply_trainer_names(config);
  return config;
}

void Config::lay(const std::string& key, const Json& value, const std::string& origin) {
  if (is_section(key) && value.is_object()) {
    entries_.erase(key);
    for (const auto& [name, member] : value.items()) {
      if (name.starts_with('_') || name == "$schema") continue;
      if (name.empty() || name.find('.') != std::string::npos) {
        refuse("{}: {} cannot be a key. Write each level of a path as an object of its own.", origin, shown(name));
      }
      lay(key.empty() ? name : fmt::format("{}.{}", key, name), member, origin);
    }
  } else if (value.is_null() && !is_model_key(key)) {
    const size_t removed =
        std::erase_if(entries_, [&](const auto& entry) { return (entry.first + ".").starts_with(key + "."); });
    if (removed == 0 && !is_section(key) && !known_keys().contains(key)) entries_[key] = {value, origin};
  } else if (key == "data.eval" && value.is_object() && peek<Json>(key).value_or(Json()).is_object()) {
    entries_[key].value.merge_patch(value);           // its sets are laid one by one
  } else if (value != "auto" || key == "strategy") {  // there, "auto" asks for something
    entries_[key] = {value, origin};
  } else if (!is_section(key)) {
    entries_.try_emplace(key, Entry{value, origin});
  }
}

void Config::check() {
  std::string problems;
  for (auto& [key, entry] : entries_) {
    const auto known = known_keys().find(key);
    std::string problem;
    if (is_section(key)) {
      problem = fmt::format("is {}, but it must be an object in braces.", shown(entry.value));
    } else if (known == known_keys().end()) {
      if (!is_model_key(key)) problem = "is not a known key." + suggestion(key);
    } else if (entry.value != "auto") {
      const std::optional<Json> canonical = known->second.canonical(entry.value);
      if (!canonical) problem = fmt::format("is {}, but {}", shown(entry.value), known->second.demand);
      entry.value = canonical.value_or(entry.value);
    }
    if (problem.empty()) continue;
    if (is_in_open_section(key)) {
      passed_over_.push_back(key);
    } else {
      problems += fmt::format("{}{}: {} {}", problems.empty() ? "" : "\n", entry.origin, key, problem);
    }
  }
  for (const std::string& key : passed_over_) entries_.erase(key);
  if (!problems.empty()) throw InputError(problems);
}

const Json* Config::use(const std::string& key) {
  expect(known_keys().contains(key), "a key is read that the table of keys lacks");
  used_.insert(key);
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.value == "auto") return nullptr;
  resolve(key, found->second.value);
  return &found->second.value;
}

void Config::resolve(const std::string& key, const Json& value) {
  std::string pointer = "/" + key;
  std::ranges::replace(pointer, '.', '/');
  resolved_[Json::json_pointer(pointer)] = value;
}

bool Config::is_auto(const std::string& key) const {
  return entries_.contains(key) && entries_.at(key).value == "auto";
}

bool Config::has_section(const std::string& section) const { return has_keys_below(entries_, section); }

ModelOverrides Config::model_overrides() {
  ModelOverrides overrides;
  for (const auto& [key, entry] : entries_) {
    if (!is_model_key(key)) continue;
    used_.insert(key);
    if (entry.value == "auto") continue;
    overrides[last_part(key)] = {entry.value, entry.origin};
    resolved_["model"][last_part(key)] = entry.value;
  }
  return overrides;
}

void Config::reject(const std::string& key, const std::string& rest) const {
  refuse("{}, but {}", statement_of(key), rest);
}

void Config::reject_both(const std::string& key, const std::string& other) const {
  refuse("two keys for one setting disagree:\n  {}\n  {}\nKeep one, or make them agree.", statement_of(key),
         statement_of(other));
}

std::string Config::statement_of(const std::string& key) const {
  if (!entries_.contains(key)) return fmt::format("{}: {} is not set", origin(key), key);
  const Entry& entry = entries_.at(key);
  return fmt::format("{}: {}{} is {}", entry.origin, key,
                     entry.spelling.empty() ? "" : fmt::format(" (from {})", entry.spelling), shown(entry.value));
}

std::string Config::origin(const std::string& key) const {
  return entries_.contains(key) ? entries_.at(key).origin : listed(files_, "and");
}

std::vector<std::string> Config::keys_without_effect() const {
  std::vector<std::string> keys = passed_over_;
  for (const auto& [key, entry] : entries_) {
    if (!used_.contains(key)) keys.push_back(entry.spelling.empty() ? key : entry.spelling);
  }
  return keys;
}

}  // namespace shardwise
