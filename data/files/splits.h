// Which files of a data set's folder make up a config and a split. The rules are those of the datasets library: the
// `configs` at the top of README.md, and otherwise the files' names.
#pragma once

#include <string>
#include <vector>

namespace shardwise {

struct SplitChoice {
  std::vector<std::string> splits{"train"};  // Exactly one of these must be there.
  std::string config{};                      // empty for the default
};

// Whether its ending is that of JSON rows or a table, perhaps compressed.
bool is_named_as_records(const std::string& file);

// `files` are relative to the folder, and `card` is the text of its README.md. `name` is for messages, which follow
// "..., but ". The result is sorted.
std::vector<std::string> files_of_split(const std::string& name, const std::vector<std::string>& files,
                                        const std::string& card, const SplitChoice& choice);

// The one of `choice` that is among `present`.
std::string choose_split(const std::string& name, const std::vector<std::string>& present, const SplitChoice& choice);

}  // namespace shardwise
