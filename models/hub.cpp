#include "models/hub.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>

namespace shardwise {
namespace {

// NAME or ORGANISATION/NAME. Such a name is also safe to show inside a shell command.
bool is_hub_name(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return !text.empty() && std::isalnum(static_cast<unsigned char>(text.front())) != 0 && text.back() != '/' &&
         std::ranges::all_of(text, plain) && std::ranges::count(text, '/') <= 1 && text.find("..") == std::string::npos;
}

Path cache_root() {
  constexpr std::array<std::pair<const char*, const char*>, 4> places{
      {{"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", "hub"}, {"XDG_CACHE_HOME", "huggingface/hub"}}};
  for (const auto& [variable, below] : places) {
    if (!environment(variable).empty()) return Path(environment(variable)) / below;
  }
  return Path(environment("HOME")) / ".cache/huggingface/hub";
}

}  // namespace

std::optional<Path> find_model_folder(const std::string& path_or_name) {
  std::error_code ignored;
  if (is_directory(Path(path_or_name), ignored)) return path_or_name;
  if (!is_hub_name(path_or_name)) return std::nullopt;
  std::string entry = "models--" + path_or_name;
  if (const size_t slash = entry.find('/'); slash != std::string::npos) entry.replace(slash, 1, "--");
  std::string commit;
  std::ifstream(cache_root() / entry / "refs/main") >> commit;
  Path snapshot = cache_root() / entry / "snapshots" / commit;
  if (!is_hub_name(commit) || !is_directory(snapshot, ignored)) return std::nullopt;
  return snapshot;
}

std::string missing_model_advice(const std::string& path_or_name) {
  std::error_code ignored;
  if (exists(Path(path_or_name), ignored)) return "that is a file. Name the folder that holds config.json.";
  if (!is_hub_name(path_or_name)) return "there is no such folder.";
  return fmt::format("there is no such folder, and no such model in {}.\nFor a model on the hub, run: hf download {}",
                     cache_root().string(), path_or_name);
}

}  // namespace shardwise
