#include "models/hf/hub.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <fstream>
#include <future>

#include "models/hf/peft.h"
#include "models/hf/text_files.h"
#include "runtime/error.h"
#include "runtime/io/json.h"
#include "runtime/io/process.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// A branch may have slashes, as refs/pr/3 does.
bool is_revision(std::string text) {
  std::erase(text, '/');
  return is_hub_name(text);
}

Path cache_root() {
  constexpr std::array<std::pair<const char*, const char*>, 4> places{
      {{"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", "hub"}, {"XDG_CACHE_HOME", "huggingface/hub"}}};
  for (const auto& [variable, below] : places) {
    if (!environment(variable).empty()) return Path(with_home_expanded(environment(variable))) / below;
  }
  return Path(environment("HOME")) / ".cache/huggingface/hub";
}

bool has_weights(const Path& folder) {
  const Path index = folder / "model.safetensors.index.json";
  if (!exists(index)) return exists(folder / "model.safetensors");
  const Json shards = read_json_object(index).value("weight_map", Json::object());
  return std::ranges::all_of(
      shards, [&](const Json& name) { return !name.is_string() || exists(folder / name.get<std::string>()); });
}

Path cache_entry(const std::string& name) {
  std::string entry = "models--" + name;
  if (const size_t slash = entry.find('/'); slash != std::string::npos) entry.replace(slash, 1, "--");
  return cache_root() / entry;
}

int64_t bytes_on_disk(const Path& folder) {
  int64_t bytes = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder, error), end; !error && file != end; file.increment(error)) {
    if (struct stat status{}; ::stat(file->path().c_str(), &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

// One line in place of the three bars that `hf` draws. A terminal sees it count.
int await_with_progress(pid_t process, const std::string& name) {
  const Path blobs = cache_entry(name) / "blobs";
  const int64_t before = bytes_on_disk(blobs);
  const auto show = [&](const char* end) {
    std::fputs(fmt::format("Downloading {}: {}{}", name, format_bytes(bytes_on_disk(blobs) - before), end).c_str(),
               stderr);
  };
  std::future<int> status = std::async(std::launch::async, await_process, process);
  while (status.wait_for(std::chrono::milliseconds(250)) != std::future_status::ready) {
    if (::isatty(STDERR_FILENO) != 0) show("    \r");
  }
  show("    \n");
  return status.get();
}

// Returns its exit status, or none if there is no such program. One pattern a call, since versions of it take several
// in different ways.
std::optional<int> download(const std::string& name, const std::string& revision, const char* pattern) {
  std::vector<std::string> words{"hf", "download", name, "--include", pattern};
  if (!revision.empty()) words.insert(words.end(), {"--revision", revision});
  const bool is_long = std::string_view(pattern).ends_with("*.safetensors");
  // Its standard output is only the folder. It also complains of each optional file that a model lacks.
  const File nowhere = File::create("/dev/null", /*keep=*/true);
  const bool is_needed = is_long || std::string_view(pattern) == "*.json";
  const auto process =
      start_process(words, STDIN_FILENO, nowhere.descriptor(), is_needed ? STDERR_FILENO : nowhere.descriptor(),
                    {"HF_HUB_DISABLE_PROGRESS_BARS=1", "HF_HUB_DISABLE_UPDATE_CHECK=1"});
  if (!process) return std::nullopt;
  return is_long ? await_with_progress(*process, name) : await_process(*process);
}

bool may_download(const std::string& name) {
  const std::string offline = lowercase(environment("HF_HUB_OFFLINE"));
  const bool online = offline != "1" && offline != "true" && offline != "yes" && offline != "on";
  std::error_code ignored;
  // A name whose first part exists here is a path, if perhaps a mistyped one, and is not sent anywhere.
  return online && is_hub_name(name) && !exists(*Path(name).begin(), ignored);
}

bool is_adapter(const Path& folder) { return exists(folder / adapter_config_name); }

// `is_new` says that the snapshot has only just got its first files.
std::optional<Path> complete_snapshot(const std::string& name, const std::string& revision, Needs needs, bool is_new) {
  std::optional<Path> folder = find_model_folder(name, revision);
  if (folder && is_adapter(*folder) && exists(*folder / "adapter_model.safetensors")) return folder;
  const bool is_usable = folder && (exists(*folder / "config.json") || exists(*folder / "tokenizer.json")) &&
                         (needs != Needs::weights || has_weights(*folder));
  // Loading a model alone in transformers leaves a snapshot without its tokenizer.
  const bool is_complete =
      is_usable && (needs == Needs::config || (has_tokenizer(*folder) && exists(*folder / "tokenizer_config.json")));
  if ((is_complete && !is_new) || !may_download(name)) return folder;
  std::vector patterns{"*.json", "*.jinja", "merges.txt", "tokenizer.model"};
  if (needs == Needs::weights) patterns.push_back("model*.safetensors");
  for (const char* pattern : patterns) {
    const std::optional<int> status = download(name, revision, pattern);
    if (status == 0) continue;
    if (status && !is_usable) refuse("{0} is no folder, and `hf download {0}` failed. Run it to see why.", name);
    return folder;  // whatever needs the missing files says so
  }
  folder = find_model_folder(name, revision);
  if (needs == Needs::weights && folder && is_adapter(*folder)) download(name, revision, "adapter_model.safetensors");
  return folder;
}

}  // namespace

bool is_hub_name(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return !text.empty() && std::isalnum(static_cast<unsigned char>(text.front())) != 0 && text.back() != '/' &&
         std::ranges::all_of(text, plain) && std::ranges::count(text, '/') <= 1 && text.find("..") == std::string::npos;
}

std::optional<Path> find_model_folder(const std::string& path_or_name, const std::string& revision) {
  std::error_code ignored;
  if (is_directory(Path(path_or_name), ignored)) return path_or_name;
  if (!is_hub_name(path_or_name)) return std::nullopt;
  const Path entry = cache_entry(path_or_name);
  std::string commit = revision;
  std::ifstream(entry / "refs" / (revision.empty() ? "main" : revision)) >> commit;
  Path snapshot = entry / "snapshots" / commit;
  if (!is_hub_name(commit) || !is_directory(snapshot, ignored)) return std::nullopt;
  return snapshot;
}

std::optional<Path> Hub::fetch(const std::string& path_or_name, Needs needs, const std::string& branch) {
  if (!branch.empty() && !is_revision(branch)) refuse("{} cannot be the name of a revision.", shown(branch));
  const auto kept = revisions_.find(path_or_name);
  const bool is_kept = kept != revisions_.end() && is_hub_name(kept->second);
  const std::string revision = is_kept ? kept->second : branch;
  const std::optional<Path> cached = find_model_folder(path_or_name, revision);
  if (cached && asks_for_latest_ && !is_kept && may_download(path_or_name)) download(path_or_name, revision, "*.json");
  std::optional<Path> folder =
      complete_snapshot(path_or_name, revision, needs, cached != find_model_folder(path_or_name, revision));
  if (folder && *folder != path_or_name) keep(path_or_name, folder->filename());
  return folder;
}

void Hub::fetch_code(const std::string& name) const {
  if (revisions_.contains(name) && may_download(name)) download(name, revisions_.at(name), "*.py");
}

std::string missing_model_advice(const std::string& path_or_name) {
  std::error_code ignored;
  if (exists(Path(path_or_name), ignored)) return "that is a file. Name the folder that holds config.json.";
  if (!is_hub_name(path_or_name)) return "there is no such folder.";
  return fmt::format("there is no such folder, and no such model in {}.\nFor a model on the hub, run: hf download {}",
                     cache_root().string(), path_or_name);
}

Path require_model_folder(const char* flag, const std::string& name, Needs needs) {
  const std::optional<Path> folder = Hub().fetch(name, needs);
  if (!folder) refuse("{} is {}, but {}", flag, name, missing_model_advice(name));
  return *folder;
}

}  // namespace shardwise
