// A run's output_dir and the files in it. Only rank 0 has one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "runtime/file.h"
#include "runtime/json.h"
#include "sharding/training.h"

namespace shardwise {

// Makes the folder if need be, and refuses one that cannot be written.
void prepare_output_dir(const Path& folder);

// Nothing that an earlier run left is overwritten.
class RunFolder {
 public:
  // Locks the folder against other runs. Refuses one that holds a finished run with other settings, or, unless
  // `may_resume`, any run.
  RunFolder(Path folder, Json config, bool may_resume);

  // Whether this very run has been done there before.
  bool finished() const { return finished_; }

  // Returns where the files of an interrupted run were moved, if there was one.
  std::optional<Path> begin();
  void log_step(const StepReport& report, bool with_loss_scale);
  void log_evaluation(int64_t step, double loss);

  // `fill` writes the folder that becomes final/ once it returns.
  void write_final(const std::function<void(const Path&)>& fill) const;
  void write_summary(const Json& summary) const;

 private:
  void log(const std::string& line);

  Path folder_;
  Json config_;
  File lock_;
  bool finished_ = false;
  std::optional<File> metrics_;
  int64_t metrics_bytes_ = 0;
};

}  // namespace shardwise
