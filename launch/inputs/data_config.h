// Reads the keys under `data`, and opens the training and evaluation sets.
#pragma once

#include <array>
#include <memory>

#include "data/dataset.h"
#include "data/files/options.h"
#include "launch/config/settings.h"
#include "launch/inputs/run_request.h"
#include "launch/inputs/text_tools.h"
#include "models/description.h"

namespace shardwise {

struct Data {
  // The set of which start-up shows a sample, or null.
  const Dataset* shown_set() const { return train ? train.get() : eval.get(); }
  // It is the sequence length if a set has not been opened.
  int64_t longest_sample() const;

  std::shared_ptr<const Dataset> train{};
  std::shared_ptr<const Dataset> eval{};
  // With several evaluation sets, which lie end to end in `eval`: each one's name, and where it ends.
  std::vector<std::string> eval_names{};
  std::vector<int64_t> eval_ends{};
  bool has_eval = false;  // the config names an evaluation set, whether or not it was opened
  int64_t sequence_length = 0;
  bool has_one_length = true;  // false where streams have a shorter default length than the rows beside them
  bool is_open = true;         // `plan` may leave sets closed
  bool shuffle = true;
  std::unique_ptr<const TextTools> text{};  // none for a program's own samples
  DataNotes notes{};
  bool has_rows = false;  // Some files have rows that are samples of their own.
  int64_t rows_per_sample = 1;
  int64_t bin_tokens = 0;             // with `packing`
  std::array<bool, 2> has_splits{};   // whether the training and the evaluation data name a folder or a hub set
  std::vector<std::string> labels{};  // of a classifier, once its files have been opened
  std::optional<int32_t> padding{};   // of a decoder with a score head
};

struct DataRequest {
  Command command;
  const ModelDescription& model;
  const EarlierRun& earlier;
  Hub& hub;
  int threads = 1;  // for tokenising
  TokenizingProgress on_progress{};
  bool needs_lengths = false;  // for packing, or for the planner
};

// `train` opens both sets, and `eval` only its own. `plan` opens only rows whose lengths decide the sequence length or
// are needed, and only if their files exist. Without a `format`, each file's first row decides.
Data open_files(const Settings& settings, const DataRequest& request, std::optional<RowFormat> format);

Data open_own_samples(const Settings& settings, const Workload& workload, Command command);

}  // namespace shardwise
