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

  // Refuses a value that is not finite in the type that it is stored in.
  void write(int parameter, int64_t first, std::span<const float> values);
  void finish();

 private:
  struct Place {
    size_t shard;
    int tensor;
  };

  Path folder_;
  DType type_;
  std::vector<Parameter> parameters_;
  std::vector<std::vector<Place>> places_;  // by parameter and part
  std::vector<SafetensorsWriter> shards_;
  Json index_;
};

void write_model_config(const Path& folder, const ModelDescription& description, DType type);
// The type that write_model_config() has noted in a folder.
DType declared_type(const Path& folder);

}  // namespace shardwise
