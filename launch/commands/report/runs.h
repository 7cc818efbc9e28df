// What `report` knows of a run, from the files in its output_dir. The run may still be going.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "launch/output/text_table.h"
#include "runtime/io/json.h"

namespace shardwise {

struct Curve {
  // At most `most` points. Each is the mean of a stretch of steps, or its largest value.
  Curve thinned(size_t most, bool keeps_peaks = false) const;

  std::vector<double> steps{};
  std::vector<double> values{};  // NaN where a figure was not finite
};

struct ReportedRun {
  std::string name{};
  bool is_finished = false;
  std::map<std::string, Curve> curves{};  // by their names in metrics.jsonl
  Json last = Json::object();             // each figure's last value
  Json settings = Json::object();         // by dotted key
  Json plan = Json::object();             // empty until the run has ended
};

// A folder that is no run stands for the runs in it. The curves are thinned to what a chart can show.
std::vector<ReportedRun> read_runs(const std::vector<std::string>& folders, int threads);

// A header, and a row for each run.
TextRows table_of_results(const std::vector<ReportedRun>& runs);
// A header, and a row for each setting in which the runs differ.
TextRows table_of_differences(const std::vector<ReportedRun>& runs);

}  // namespace shardwise
