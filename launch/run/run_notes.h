// What a checkpoint, and summary.json, note about the run that wrote them. All that shardwise knows about the runs of
// earlier releases is in read_run_notes().
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "models/hf/hub.h"
#include "runtime/io/json.h"

namespace shardwise {

// The checkpoint with the lowest evaluation loss so far.
struct BestRecord {
  std::string measure{};  // stands for the evaluation set and the metric
  int64_t step = 0;       // 0 while there is none
  double loss = 0;
  std::string folder{};    // the output_dir that holds it, if that is another run's
  int64_t evaluated = -1;  // the last step that has been compared
};

struct RunNotes {
  Json to_json() const;

  Json recipe = Json::object();  // a RunIdentity
  Json config = Json::object();  // resolved
  std::string origin{};          // the named checkpoint at which the run began
  // By key: the defaults of the release in which the run began, where today's are others.
  Json kept_defaults = Json::object();
  Revisions revisions{};
  std::optional<std::string> evaluation_set{};  // its digest, if that is known
  std::optional<BestRecord> best{};
  bool has_sampled_digests = false;  // those in `recipe` are of Coverage::sampled
};

// Reads the notes of any release into today's form.
RunNotes read_run_notes(const Json& stored);
RunNotes notes_in_summary(const Json& summary);

}  // namespace shardwise
