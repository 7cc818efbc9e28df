// The results of `bench`, as a table whose rows are printed when they are known, and as JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/commands/bench/measurement.h"
#include "launch/commands/bench/variants.h"

namespace shardwise {

struct BenchRow {
  enum class Status : uint8_t { measured, does_not_fit, refused, failed };

  const Variant* variant = nullptr;
  int ranks = 1;
  Status status = Status::measured;
  std::string message{};  // why it was not measured
  Measurement measurement{};
  double scaling = 1;  // its speed for each processor, against that of its variant's first measured row
};

class BenchTable {
 public:
  BenchTable(const Variants& variants, bool has_gpus);

  std::string header() const;
  std::string line(const BenchRow& row) const;
  // What the rows were measured on, and what their figures mean.
  std::string footer(const std::vector<BenchRow>& rows) const;
  // "4 ranks with zero_optimization.stage=2"
  std::string name_of(const BenchRow& row) const;
  Json json(const BenchRow& row) const;

 private:
  struct Column {
    std::string title;
    size_t width;
  };

  std::string joined(const std::vector<std::string>& cells) const;

  std::vector<std::string> keys_;
  bool has_gpus_;
  std::vector<Column> columns_;
};

}  // namespace shardwise
