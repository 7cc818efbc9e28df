// Writes a model's weights by the names of its tensors, as a Hugging Face folder or as a PEFT folder.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "launch/inputs/open_model.h"
#include "models/bridge/bridge.h"

namespace shardwise {

class ModelWriter {
 public:
  // The whole model, without adapters. `seed` is the run's.
  static ModelWriter whole(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes, uint64_t seed);
  // Only the trained tensors of a model with LoRA.
  static ModelWriter adapter(const Path& folder, const OpenModel& model, DType type);

  void write(const Parameter& parameter, int64_t first, std::span<const float> values);
  // Writes the tensors of which nothing has come, and finishes the files.
  void finish_with(const TensorSources& rest);

 private:
  // Tensors that files hold in another form, such as fused experts one by one. They are held until all have come.
  struct Conversion {
    int64_t missing_elements = 0;
    BridgedModule::Tensors held{};
  };
  // One of the model's own tensors, and where it goes.
  struct Entry {
    Parameter tensor;
    std::vector<std::string> stored_names{};
    std::shared_ptr<Conversion> conversion{};
    bool has_begun = false;
  };

  ModelWriter(std::vector<Entry> entries, const std::vector<Parameter>& stored, WeightsWriter writer,
              std::shared_ptr<const BridgedModule> module = {});
  static ModelWriter renaming(const Path& folder, const std::vector<Parameter>& tensors, const OpenModel& model,
                              DType type, int64_t shard_bytes, bool is_adapter);
  static ModelWriter bridged(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes,
                             uint64_t seed);
  void write(Entry& entry, int64_t first, std::span<const float> values);

  std::vector<Entry> entries_;
  std::map<std::string, int> own_numbers_;
  std::map<std::string, int> stored_numbers_;
  WeightsWriter writer_;
  std::shared_ptr<const BridgedModule> module_;
};

// Turns a folder with a model's config.json and an adapter's files into one that PEFT and transformers take for an
// adapter. Such a folder gets published, so the path of the base on this machine is taken out.
void make_peft_folder(const Path& folder);

}  // namespace shardwise
