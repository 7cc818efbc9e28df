// A model's config.json, with the user's `model` keys laid over it. Errors say which of the two gave a value.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/json_reader.h"
#include "runtime/layer_kernels.h"

namespace shardwise {

struct ModelOverride {
  Json value{};
  std::string origin{};  // the file that gave it
};
using ModelOverrides = std::map<std::string, ModelOverride>;

// Changes only the members that `later` names. Where it names another rope_type, the earlier type's scaling goes, and
// its rope_theta stays.
Json overlaid_section(const Json& earlier, const Json& later);

class ConfigFile final : public JsonReader {
 public:
  // Without a file, the overrides describe a fresh model.
  ConfigFile(const std::optional<Path>& path, ModelOverrides overrides);

  // The object under `key`, with the members of that key's override as its own overrides.
  ConfigFile section(const std::string& key) const;

  bool is_section() const { return !keys_prefix_.empty(); }
  bool fresh() const { return fresh_; }
  bool overridden(const std::string& key) const { return overrides_.contains(key); }

  // Whether the override of `key` is a plain value, or has this member itself, directly or within `part`.
  bool states(const std::string& key, const char* part, const std::string& member) const;

  std::string choice(const std::string& key, const std::string& fallback, const std::vector<std::string>& choices);
  // Both keys must have been looked up. The error blames the one that the user gave.
  void check_divides(const std::string& divisor, const std::string& multiple) const;
  // After all look-ups: refuses an override that neither they nor the folder's own file know.
  void check_overrides() const;

 private:
  ConfigFile(const Json& stored, const std::string& source, std::string keys_prefix, ModelOverrides overrides);
  std::string describe(const std::string& key) const override;

  Json stored_;
  std::string file_source_;
  std::string keys_prefix_;  // of a section, such as "text_config."
  bool fresh_;
  ModelOverrides overrides_;
};

Activation read_activation(ConfigFile& file, const std::string& key, const std::string& fallback);
// The default is 0 for a fresh model, and transformers' 0.1 for a folder.
float read_dropout(ConfigFile& file, const std::string& key);
// Refuses cross-attention and pruned heads.
void refuse_changed_attention(ConfigFile& file);

}  // namespace shardwise
