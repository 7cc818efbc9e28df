// Writes a model's weights by the names of its tensors, as a Hugging Face folder or as a PEFT folder.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launch/inputs/open_model.h"

namespace shardwise {

class ModelWriter {
 public:
  // The whole model, without adapters.
  static ModelWriter whole(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes);
  // Only the trained tensors of a model with LoRA.
  static ModelWriter adapter(const Path& folder, const OpenModel& model, DType type);

  void write(const Parameter& parameter, int64_t first, std::span<const float> values);
  // Writes the tensors of which nothing has come, and finishes the files.
  void finish_with(const TensorSources& rest);

 private:
  ModelWriter(std::vector<Parameter> tensors, WeightsWriter writer);

  std::vector<Parameter> tensors_;  // under the model's own names
  std::map<std::string, int> numbers_;
  std::vector<bool> begun_;
  WeightsWriter writer_;
};

// Turns a folder with a model's config.json and an adapter's files into one that PEFT and transformers take for an
// adapter. Such a folder gets published, so the path of the base on this machine is taken out.
void make_peft_folder(const Path& folder);

}  // namespace shardwise
