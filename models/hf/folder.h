// Hugging Face model folders, in and out.
#pragma once

#include <string>
#include <vector>

#include "models/description.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"
#include "runtime/weights.h"

namespace shardwise {

// The tensors in a model's folder, matched to its parameters. Opening reads headers only, and refuses a tensor
// that is missing or has another shape.
class StoredWeights {
 public:
  StoredWeights(const Path& folder, const ModelDescription& description);

  // `fresh` fills a task head that the folder lacks. Without it, that gets zeros.
  WeightSource source(WeightSource fresh = {}) const;
  bool lacks_task_head() const { return lacks_task_head_; }
  // The model's parameters under the folder's names.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // The stored type of the largest tensor.
  DType type() const { return type_; }
  const std::vector<std::string>& unused() const { return unused_; }

 private:
  std::vector<Parameter> parameters_;
  std::vector<std::vector<StoredTensor>> tensors_;  // by parameter and part
  DType type_ = DType::fp32;
  std::vector<std::string> unused_;
  bool lacks_task_head_ = false;
};

constexpr int64_t usual_shard_bytes = 50'000'000'000;

// model.safetensors, or if the tensors have more than `shard_bytes`, shards with their index.
class WeightsWriter {
 public:
  WeightsWriter(Path folder, std::vector<Parameter> parameters, DType type, int64_t shard_bytes);

  void write(int parameter, int64_t first, std::span<const float> values);
  void finish() const;

 private:
  struct Place {
    size_t shard;
    int tensor;
  };

  Path folder_;
  std::vector<Parameter> parameters_;
  std::vector<std::vector<Place>> places_;  // by parameter and part
  std::vector<SafetensorsWriter> shards_;
  Json index_;
};

void write_model_config(const Path& folder, const ModelDescription& description, DType type);
// The type that write_model_config() has noted in a folder.
DType declared_type(const Path& folder);

// The eos_token_id values of a config.json or a generation_config.json. None if the file is missing.
std::vector<int32_t> end_tokens_in(const Path& file);
// Makes the folder's model stop at this token, if it would not.
void declare_end_token(const Path& folder, int32_t token);

bool has_tokenizer(const Path& folder);
// It copies the generation config too, which names the tokenizer's special tokens.
void copy_tokenizer(const Path& from, const Path& to);

}  // namespace shardwise
