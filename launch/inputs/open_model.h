// A model as a config states it: its plain description, how it is tuned, and where each of its weights comes from.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/inputs/run_request.h"
#include "launch/inputs/tuning_config.h"

namespace shardwise {

// The sources that it returns point into it.
struct OpenModel {
  bool has_frozen_tensors() const { return !tuning.frozen.empty(); }

  // Every tensor of `tuned`, before any training. `seed` is the run's, and fresh weights are drawn on `threads`.
  TensorSources tensors(uint64_t seed, int threads = 1) const;
  // The same with another base, which may be null, and other tensors in place of `trained`.
  TensorSources tensors_of_parts(const StoredWeights* its_base, TensorSources of_adapter, uint64_t seed,
                                 int threads) const;
  // For the engine, with the tensors of a checkpoint in place of the others.
  StartingWeights starting_weights(uint64_t seed, int threads, TensorSources resumed) const;

  // The model without adapters or NF4 that computes the same, and its tensors.
  Model merged_model() const;
  TensorSources merged_tensors(uint64_t seed) const;

  // A tensor as the base folder holds it. Its name may have another prefix, and fused experts may be split.
  Parameter as_in_base(const Parameter& tensor) const;
  // Whether a checkpoint lacks something that final/ has, such as frozen tensors, buffers or a vision tower.
  bool needs_base_for_export() const;
  // Whether final/ gets all the files of the base that hold no weights.
  bool copies_base_files() const { return source.base && (description.bridged || description.carries_other_tensors); }
  // A tensor's name in final/.
  std::string exported_name(const std::string& tensor) const;
  BaseNote base_note(uint64_t seed) const;

  ModelSource source;
  ModelDescription description;  // of the plain model
  TuningSpec tuning;
  Model tuned;
  std::map<std::string, std::string> adapter_names{};  // PEFT's, for the trained tensors of a model with adapters
  std::vector<std::string> warnings{};
  std::string base_revision{};  // of a base on the hub

  // `plan` and `bench` have none of the rest.
  std::unique_ptr<const StoredWeights> base{};  // null if there is no base folder
  std::string base_hash{};                      // only for training, or to check a base, since it reads all of the base
  TensorSources trained{};                      // those of source.trained
};

// It reads the headers of the weights, and makes no collective call. A checkpoint's files are verified by the ranks
// between them. `labels` are those of a classifier's data, if that has been read.
OpenModel open_model(const Settings& settings, const RunRequest& request, Mode mode, Hub& hub, int rank = 0,
                     int ranks = 1, const std::vector<std::string>& labels = {});

// Each is empty unless it was given.
struct SavedModelOptions {
  std::string base{};
  std::string quantization{};
  bool allows_other_base = false;
  std::vector<std::string> ignore_weights{};
  bool trusts_remote_code = false;
  bool is_built_in = false;  // The command cannot run a model through PyTorch.
};

// For `generate` and `export`, which have no config. `flag` is the argument that has named the folder.
OpenModel open_saved_model(const Path& folder, const std::string& flag, const SavedModelOptions& saved,
                           const Caller& caller);

}  // namespace shardwise
