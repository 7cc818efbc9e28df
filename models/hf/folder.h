// Hugging Face model folders, in and out.
#pragma once

#include <string>
#include <vector>

#include "models/description.h"
#include "models/hf/bitsandbytes.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"
#include "runtime/weights.h"

namespace shardwise {

// Whether a folder has model.safetensors, or an index of its shards.
bool has_model_weights(const Path& folder);

bool is_of_classifier(const std::string& tensor);

// The tensors in a model's folder, matched to its parameters. Opening reads headers only, and refuses a tensor
// that is missing or has another shape.
class StoredWeights {
 public:
  StoredWeights(const Path& folder, const ModelDescription& description);

  // `fresh` fills a task head that the folder lacks. Without it, that gets zeros.
  WeightSource source(WeightSource fresh = {}) const;
  // The tensors that bitsandbytes has quantised, by the folder's names. source() dequantises them.
  const std::map<std::string, StoredNf4>& packed() const { return packed_; }
  // These two take one of the model's tensors. The second reads `count` of its elements.
  bool is_packed(const std::string& tensor) const;
  void read_blocks(const std::string& tensor, int64_t first, int64_t count, std::span<Nf4Block> blocks) const;
  // The files that hold the model's tensors, in the order of their names.
  std::vector<SteadyFile> files() const;
  bool lacks_task_head() const { return lacks_task_head_; }
  bool lacks_pooler() const { return lacks_pooler_; }
  // The model's parameters under the folder's names.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // One of the model's tensors as the folder holds it. Experts that it holds one by one are the result's parts.
  Parameter stored_as(const Parameter& tensor) const;
  // The tensors that go into a trained model's folder as they are.
  std::vector<RawTensor> carried() const;
  // Whether a trained model's folder needs more of this one than the names of its tensors.
  bool is_needed_for_export() const;
  // The stored type of the largest tensor.
  DType type() const { return type_; }
  const std::vector<std::string>& unused() const { return unused_; }
  // Of a bridged model: any tensor of the folder, for a copy.
  RawTensor raw(const std::string& name) const { return RawTensor::of(name, all_.at(name)); }

 private:
  using Tensors = std::map<std::string, StoredTensor>;

  void match_built_in(Tensors stored, const ModelDescription& description, const Path& folder);
  void match_bridged(const ModelDescription& description);
  TensorSource take_tensor(Tensors& stored, const Parameter& form, bool conv1d, bool may_grow);
  // Each takes the tensor that the folder calls `name` out of `stored`.
  TensorSource take_plain(Tensors& stored, const std::string& name, const Parameter& wanted, bool may_grow);
  // Empty unless it is quantised. bitsandbytes stores a Conv1D weight transposed.
  TensorSource take_packed(Tensors& stored, const std::string& name, const Parameter& wanted, bool conv1d);
  void note_unused(const Tensors& stored, const ModelDescription& description);

  Tensors all_;
  int64_t largest_ = 0;  // the elements of the tensor that type_ is of
  std::vector<Parameter> parameters_;
  std::vector<std::vector<TensorSource>> tensors_;  // by parameter and part
  std::map<std::string, Parameter> forms_;          // by the model's names for its tensors
  std::map<std::string, StoredNf4> packed_;
  Tensors carried_;
  std::map<Path, SteadyFile> files_;
  DType type_ = DType::fp32;
  std::vector<std::string> unused_;
  bool lacks_task_head_ = false;
  bool lacks_pooler_ = false;
  bool keeps_stored_names_ = false;
};

constexpr int64_t usual_shard_bytes = 50'000'000'000;

// STEM.safetensors, or if the tensors have more than `shard_bytes`, shards with their index.
class WeightsWriter {
 public:
  WeightsWriter(Path folder, std::vector<Parameter> parameters, DType type, int64_t shard_bytes,
                std::string stem = "model", const std::vector<RawTensor>& raw = {});

  // Refuses a value that is not finite in the type that it is stored in.
  void write(int parameter, int64_t first, std::span<const float> values);
  void finish();

 private:
  struct Place {
    size_t shard;
    int tensor;
  };

  Path folder_;
  std::string stem_;
  DType type_;
  std::vector<Parameter> parameters_;
  std::vector<std::vector<Place>> places_;  // by parameter and part
  std::vector<SafetensorsWriter> shards_;
  Json index_;
};

// Copies the files of a model's folder that hold no weights, and that `to` does not have yet.
void copy_other_files(const Path& from, const Path& to);

void write_model_config(const Path& folder, const ModelDescription& description, DType type);
// The type that write_model_config() has noted in that file.
DType declared_type(const Path& config);

}  // namespace shardwise
