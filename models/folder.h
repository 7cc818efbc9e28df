// Hugging Face model folders, in and out.
#pragma once

#include <string>
#include <vector>

#include "models/description.h"
#include "runtime/safetensors.h"

namespace shardwise {

// The tensors in a model's folder, matched to its parameters. Opening reads headers only, and refuses a tensor
// that is missing or has another shape.
class StoredWeights {
 public:
  StoredWeights(const Path& folder, const ModelDescription& description);

  WeightSource source() const;
  // The model's parameters under the folder's names.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // That of the largest tensor.
  DType type() const { return type_; }
  const std::vector<std::string>& unused() const { return unused_; }

 private:
  std::vector<Parameter> parameters_;
  std::vector<StoredTensor> tensors_;
  DType type_ = DType::fp32;
  std::vector<std::string> unused_;
};

void write_model_config(const Path& folder, const ModelDescription& description, DType type);

bool has_tokenizer(const Path& folder);
// With the generation config, which names the tokenizer's special tokens.
void copy_tokenizer(const Path& from, const Path& to);

}  // namespace shardwise
