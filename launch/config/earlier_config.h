// The resolved_config.json that an earlier start of a run has left in its output_dir.
#pragma once

#include <optional>
#include <utility>

#include "runtime/io/json.h"

namespace shardwise {

constexpr const char* resolved_config_name = "resolved_config.json";

class EarlierConfig {
 public:
  // For a run that has no output_dir.
  EarlierConfig() = default;
  explicit EarlierConfig(const Path& output_dir) : path_(output_dir / resolved_config_name) {}

  const Path& path() const { return path_; }
  // Empty if there is none, or if it is damaged: a checkpoint has all that resuming needs, and each start writes this
  // file anew. It is read once, and only if something asks for it.
  const Json& values() const {
    if (!values_) values_ = exists(path_) ? parse_own_json_or_null(read_file(path_, 64 << 20)) : Json();
    if (!values_->is_object()) values_ = Json::object();
    return *values_;
  }

 private:
  Path path_;
  mutable std::optional<Json> values_;
};

}  // namespace shardwise
