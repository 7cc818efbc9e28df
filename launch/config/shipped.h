// The configs that come with shardwise. They are built into the program, so that a name finds one from any folder.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise {

// Replaces each name that is no file by a path that stands for its shipped config. "<shipped>/benchmarks/gpt_1.3b.json"
// is found by gpt_1.3b, with or without its folders and its ending. A plain "stage3.json" may well be meant for a file
// of the user's own, so that form finds a shipped config only if the command `writes_nothing`.
std::vector<std::string> with_shipped_configs(std::vector<std::string> names, bool writes_nothing);

// The text of the config that such a path stands for. None for any other path.
std::optional<std::string_view> shipped_config_text(const std::string& path);

// Without their folders and endings.
std::vector<std::string> shipped_config_names();

}  // namespace shardwise
