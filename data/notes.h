// What a user should hear about a data set that was read without an error.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>

namespace shardwise {

// The labels that the rows of a classifier have.
struct FoundLabels {
  bool has_numbers() const { return least <= largest; }
  void add_number(double label) { add({{}, label, label, label != std::floor(label)}); }
  void add(const FoundLabels& other) {
    names.insert(other.names.begin(), other.names.end());
    least = std::min(least, other.least);
    largest = std::max(largest, other.largest);
    has_fractions = has_fractions || other.has_fractions;
    missing += other.missing;
  }

  std::set<std::string> names{};
  double least = 1e300;
  double largest = -1e300;
  bool has_fractions = false;
  int64_t missing = 0;  // rows without one
};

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
    labels.add(other.labels);
    cut_rows += other.cut_rows;
    dropped_rows += other.dropped_rows;
    has_rows = has_rows || other.has_rows;
    used_cache = used_cache || other.used_cache;
  }

  std::set<std::string> ignored_fields{};
  std::set<std::string> warnings{};
  std::set<std::string> found_columns{};  // the entries of data.columns that some row has, by our names
  bool has_rows = false;
  bool used_cache = false;
  // Only for rows that get a score as a whole.
  FoundLabels labels{};
  int64_t cut_rows = 0;
  int64_t dropped_rows = 0;
};

}  // namespace shardwise
