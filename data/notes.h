// What a user should hear about a data set that was read without an error.
#pragma once

#include <set>
#include <string>

namespace shardwise {

struct DataNotes {
  static constexpr size_t most = 100;  // of each kind, since a file may have a new field in every row

  void ignore(const std::string& field) {
    if (ignored_fields.size() < most) ignored_fields.insert(field);
  }
  void warn(const std::string& sentence) {
    if (warnings.size() < most) warnings.insert(sentence);
  }
  void add(const DataNotes& other) {
    for (const std::string& field : other.ignored_fields) ignore(field);
    for (const std::string& sentence : other.warnings) warn(sentence);
    found_columns.insert(other.found_columns.begin(), other.found_columns.end());
    has_rows = has_rows || other.has_rows;
    used_cache = used_cache || other.used_cache;
  }

  std::set<std::string> ignored_fields{};
  std::set<std::string> warnings{};
  std::set<std::string> found_columns{};  // the entries of data.columns that some row has, by our names
  bool has_rows = false;
  bool used_cache = false;
};

}  // namespace shardwise
