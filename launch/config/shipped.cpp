#include "launch/config/shipped.h"

#include <map>

#include "runtime/error.h"
#include "runtime/io/file.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr std::string_view shipped_folder = "<shipped>/";

// By their paths within configs/, without the ending.
const std::map<std::string, std::string_view>& shipped_configs() {
  static const std::map<std::string, std::string_view> files{
#include "shipped_configs.inc"
  };
  return files;
}

// Returns the path that stands for a shipped config.
std::optional<std::string> find_shipped_config(const std::string& name) {
  const std::string ending = "/" + name + (name.ends_with(".json") ? "" : ".json");
  for (const auto& [path, text] : shipped_configs()) {
    if (fmt::format("/configs/{}.json", path).ends_with(ending)) return fmt::format("{}{}.json", shipped_folder, path);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string_view> shipped_config_text(const std::string& path) {
  if (!path.starts_with(shipped_folder)) return std::nullopt;
  const auto found = shipped_configs().find(Path(path.substr(shipped_folder.size())).replace_extension().string());
  return found != shipped_configs().end() ? std::optional(found->second) : std::nullopt;
}

std::vector<std::string> shipped_config_names() {
  std::vector<std::string> names;
  for (const auto& [path, text] : shipped_configs()) names.push_back(Path(path).filename().string());
  return names;
}

std::vector<std::string> with_shipped_configs(std::vector<std::string> names, bool writes_nothing) {
  for (std::string& name : names) {
    const Path path(name);
    std::error_code ignored;
    // A run's folder may have the name of its config.
    if (exists(symlink_status(path, ignored)) && !is_directory(path, ignored)) continue;
    const bool is_plain_file = !path.has_parent_path() && name.ends_with(".json");
    const std::optional<std::string> shipped = find_shipped_config(name);
    if (shipped && is_plain_file && !writes_nothing)
      refuse("{}: there is no such file here. For the shipped config of that name, write {}.", name,
             path.stem().string());
    if (shipped) {
      name = *shipped;
    } else if (!path.has_parent_path() && !name.ends_with(".json") && !exists(path, ignored)) {
      refuse("{}: there is no such file, and no shipped config of that name.{}\nThe shipped ones are {}.", name,
             did_you_mean(name, shipped_config_names()), listed(shipped_config_names(), "and"));
    }
  }
  return names;
}

}  // namespace shardwise
