// Finds a model's folder: as a path, or by its hub name in the Hugging Face cache.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "runtime/io/file.h"

namespace shardwise {

// What a caller reads of a folder. Each includes those before it.
enum class Needs : uint8_t { config, tokenizer, weights };

// From a hub name to a commit.
using Revisions = std::map<std::string, std::string>;

// NAME or ORGANISATION/NAME. Such a name is also safe to show inside a shell command.
bool is_hub_name(const std::string& text);

// Without a `revision`, it takes the commit that main was when the hub was last asked.
std::optional<Path> find_model_folder(const std::string& path_or_name, const std::string& revision = "");

// One run's view of the hub, in which each name stands for one commit.
class Hub {
 public:
  // With `asks_for_latest`, a name that is not `kept` means today's main, as in transformers. If the hub cannot be
  // reached, it means the commit in the cache.
  explicit Hub(bool asks_for_latest = false, Revisions kept = {})
      : asks_for_latest_(asks_for_latest), revisions_(std::move(kept)) {}

  // A model that the cache lacks, whole or in part, is first downloaded with `hf`, if that is installed and
  // HF_HUB_OFFLINE is not set. Throws InputError if that fails. A `branch` may also be a tag or a commit.
  std::optional<Path> fetch(const std::string& path_or_name, Needs needs, const std::string& branch = "");
  // Adds the Python files to the snapshot of a name that has been fetched.
  void fetch_code(const std::string& name) const;
  void keep(const std::string& name, const std::string& revision) { revisions_.emplace(name, revision); }
  bool asks_for_latest() const { return asks_for_latest_; }
  const Revisions& revisions() const { return revisions_; }

 private:
  bool asks_for_latest_;
  Revisions revisions_;
};

// What to tell a user whose model was not found, to follow "..., but ".
std::string missing_model_advice(const std::string& path_or_name);

// Hub::fetch() for a command line's `flag`. It refuses a name that it cannot find.
Path require_model_folder(const char* flag, const std::string& name, Needs needs);

}  // namespace shardwise
