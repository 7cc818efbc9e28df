// Reads a run's whole state from a folder, whose form knows nothing of ranks or strategy. docs/checkpoints.md has the
// format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"
#include "sharding/training/checkpoint_pieces.h"
#include "sharding/training/training.h"

namespace shardwise {

// A file is missing or fails its checksum. One that is intact but does not suit this version or model is an InputError.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

class Checkpoint {
 public:
  // Reads and checks the manifest.
  explicit Checkpoint(Path folder);

  // Checks this rank's share of the other files.
  void verify(int rank, int ranks) const;

  const Path& folder() const { return folder_; }
  const TrainingState& state() const { return state_; }
  const Json& notes() const { return notes_; }
  // Its tensors, under their own names or under the names that an export gives them.
  std::vector<Parameter> tensors(bool exported) const;
  // The names of all its files, with the manifest first.
  std::vector<std::string> files() const;
  // The files that CheckpointContent::add_files wrote.
  std::vector<std::string> added_files() const;

  // Both refuse a model whose trained parameters are not this checkpoint's tensors. They give no values for frozen
  // parameters.
  WeightSource master_weights(const std::vector<Parameter>& parameters) const;
  // It also refuses an optimizer whose `states` the checkpoint lacks, but converts AdamW's to and from 8 bits.
  StateReader optimizer_states(const std::vector<Parameter>& parameters, const std::vector<std::string>& states) const;

 private:
  struct FileEntry {
    int64_t bytes = 0;
    std::string checksum;
    bool holds_state = false;
  };
  struct TensorEntry {
    std::string name;
    std::string exported_name;
    std::vector<int64_t> shape;
  };

  void read_manifest(const Json& manifest);

  Path folder_;
  TrainingState state_;
  Json notes_;
  std::map<std::string, FileEntry> files_;
  std::vector<TensorEntry> tensors_;
  std::vector<std::string> states_;
  std::map<std::string, TensorSplit> splits_;  // by tensor. Checkpoints of earlier releases have none
};

}  // namespace shardwise
