#include "models/folder.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "runtime/error.h"

namespace shardwise {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

constexpr std::array vocabulary_files{"tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"};
constexpr std::array companion_files{"merges.txt",        "tokenizer_config.json", "special_tokens_map.json",
                                     "added_tokens.json", "chat_template.jinja",   "generation_config.json"};

Tensors open_shards(const Path& index_path) {
  const Json index = read_json_object(index_path);
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    refuse("{}: has no weight_map.", index_path.string());
  }
  std::set<std::string> files;
  for (const Json& file : index["weight_map"]) {
    if (!file.is_string() || file.get<std::string>().find('/') != std::string::npos) {
      refuse("{}: weight_map names {}, but shards must be files in the same folder.", index_path.string(), shown(file));
    }
    files.insert(file.get<std::string>());
  }
  Tensors tensors;
  for (const std::string& file : files) {
    Tensors more = open_safetensors(index_path.parent_path() / file);
    tensors.merge(more);
    if (!more.empty()) refuse("{}: {} is in two shards.", index_path.string(), more.begin()->first);
  }
  return tensors;
}

Tensors open_tensors(const Path& folder) {
  if (exists(folder / "model.safetensors")) return open_safetensors(folder / "model.safetensors");
  if (exists(folder / "model.safetensors.index.json")) return open_shards(folder / "model.safetensors.index.json");
  const bool pickled = exists(folder / "pytorch_model.bin") || exists(folder / "pytorch_model.bin.index.json");
  refuse("{}: has no model.safetensors.{}", folder.string(),
         pickled ? " Its weights are pickled: load the model in transformers and call save_pretrained." : "");
}

// By a few runs spread over them: no rank reads a whole tensor.
bool look_alike(const StoredTensor& one, const StoredTensor& other, int64_t elements) {
  if (one.shape != other.shape) return false;
  constexpr int64_t probes = 16;
  std::vector<float> ours(std::min<int64_t>(elements, 1024));
  std::vector<float> theirs(ours.size());
  for (int64_t probe = 0; probe <= probes; ++probe) {
    const int64_t first = (elements - std::ssize(ours)) * probe / probes;
    one.read(first, ours);
    other.read(first, theirs);
    if (!std::ranges::equal(std::as_bytes(std::span(ours)), std::as_bytes(std::span(theirs)))) return false;
  }
  return true;
}

}  // namespace

StoredWeights::StoredWeights(const Path& folder, const ModelDescription& description)
    : parameters_(description.model.parameters) {
  Tensors stored = open_tensors(folder);
  const std::string& prefix = description.optional_prefix;
  int64_t largest = 0;
  for (Parameter& parameter : parameters_) {
    auto found = stored.find(parameter.name);
    if (found == stored.end() && parameter.name.starts_with(prefix))
      found = stored.find(parameter.name.substr(prefix.size()));
    if (found == stored.end())
      refuse("{}: the weights lack {}, which this model needs.", folder.string(), parameter.name);
    const auto& [name, tensor] = *found;
    const std::string path = tensor.file.path().string();
    if (!tensor.type) refuse("{}: {} is of type {}, but F32, BF16 or F16 is needed.", path, name, tensor.type_name);
    if (tensor.shape != parameter.shape) {
      refuse("{}: {} has shape {}, but the model's config makes it {}.", path, name, shown(tensor.shape),
             shown(parameter.shape));
    }
    if (parameter.elements() > largest) type_ = *tensor.type;
    largest = std::max(largest, parameter.elements());
    parameter.name = name;
    tensors_.push_back(tensor);
    stored.erase(found);
  }

  for (const auto& [name, tensor] : stored) {
    if (name == "lm_head.weight" && description.tied_head) {
      const Parameter& tied = parameters_[*description.tied_head];
      if (look_alike(tensor, tensors_[*description.tied_head], tied.elements())) continue;
      refuse("{}: lm_head.weight differs from {}, but the model ties them. Set model.tie_word_embeddings to false.",
             tensor.file.path().string(), tied.name);
    }
    const auto ends_name = [&stored_name = name](const std::string& suffix) { return stored_name.ends_with(suffix); };
    if (std::ranges::none_of(description.ignored_suffixes, ends_name)) unused_.push_back(name);
  }
}

WeightSource StoredWeights::source() const {
  return [this](int parameter, int64_t first, std::span<float> values) { tensors_[parameter].read(first, values); };
}

void write_model_config(const Path& folder, const ModelDescription& description, DType type) {
  Json config = description.config;
  constexpr std::array torch_names{"float32", "bfloat16", "float16"};
  config["dtype"] = config["torch_dtype"] = torch_names.at(static_cast<size_t>(type));  // transformers 5, and 4
  write_json(folder / "config.json", config);
}

bool has_tokenizer(const Path& folder) {
  return std::ranges::any_of(vocabulary_files, [&](const char* name) { return exists(folder / name); });
}

void copy_tokenizer(const Path& from, const Path& to) {
  // By content: the hub cache holds links to read-only files.
  const auto copy_if_there = [&](const char* name) {
    if (exists(from / name)) write_file(to / name, MappedFile(from / name).bytes());
  };
  std::ranges::for_each(vocabulary_files, copy_if_there);
  std::ranges::for_each(companion_files, copy_if_there);
}

}  // namespace shardwise
