// The keys under `data`, and the opening of the sets that they name.
#pragma once

#include <cstdint>
#include <memory>

#include "data/dataset.h"
#include "launch/config/config.h"
#include "launch/spec/command.h"
#include "launch/spec/text_tools.h"
#include "launch/trainer.h"
#include "models/description.h"

namespace shardwise {

struct Data {
  std::unique_ptr<Dataset> train{};
  std::unique_ptr<Dataset> eval{};
  bool has_eval = false;  // named in the config, opened or not
  int64_t sequence_length = 0;
  bool shuffle = true;
  std::unique_ptr<TextTools> text{};  // none for a program's own samples
  int64_t longest_answer = 0;         // in tokens, for a model that finds them
};

// `train` opens both sets and `eval` its own. `plan` opens only rows whose length decides the sequence length, and
// only if they are there.
// `options` has the threads and the progress for tokenising.
Data open_data(Config& config, const ModelDescription& model, Command command, const Path& output_dir,
               DataOptions options);
Data own_data(Config& config, const Workload& workload, Command command);

}  // namespace shardwise
