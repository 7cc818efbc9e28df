#include "launch/config/settings.h"

#include "launch/config/defaults.h"
#include "launch/config/keys.h"
#include "launch/config/merge.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::vector<std::string> files_among(const std::vector<Source>& sources) {
  std::vector<std::string> files;
  for (const Source& source : sources) {
    if (!source.origin.starts_with("--")) files.push_back(source.origin);
  }
  return files;
}

std::shared_ptr<const Entries> entries_of(const std::vector<Source>& sources, const Json& kept) {
  const std::vector<std::string> files = files_among(sources);
  Entries entries = merge(sources);
  // A message about a key that is not set names the files that could have set it.
  for (const auto& [key, rule] : known_keys()) {
    if (rule.role != Role::spelling)
      entries.emplace(key, Entry{.key = key, .origin = files.empty() ? "the command line" : listed(files, "and")});
  }
  Json defaults = {{"output_dir", ("runs" / Path(files.empty() ? "run" : files.front()).stem()).string()}};
  defaults.update(kept);
  return std::make_shared<const Entries>(with_defaults(std::move(entries), defaults));
}

}  // namespace

ModelOverrides ModelSettings::overrides() const {
  ModelOverrides all;
  for (const auto& [key, entry] : *entries) {
    if (is_model_override(key) && entry.is_stated()) all[key.substr(key.find('.') + 1)] = {entry.value, entry.origin};
  }
  return all;
}

std::map<std::string, std::string> DataSettings::columns() const {
  std::map<std::string, std::string> all;
  for (const auto& [key, entry] : *entries) {
    if (lies_in(key, "data.columns") && entry.is_stated()) all[key.substr(key.rfind('.') + 1)] = entry.value;
  }
  return all;
}

Settings::Settings(std::vector<Source> its_sources, const Json& kept_defaults)
    : SettingsSection{entries_of(its_sources, kept_defaults)}, sources(std::move(its_sources)) {}

std::vector<std::string> Settings::files() const { return files_among(sources); }

}  // namespace shardwise
