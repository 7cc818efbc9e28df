#include "models/hf/folder.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "runtime/error.h"

namespace shardwise {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

constexpr std::array torch_names{"float32", "bfloat16", "float16"};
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
  if (exists(folder / "manifest.json"))
    refuse("{}: is a checkpoint. `shardwise export` makes a model's folder of it.", folder.string());
  const bool pickled = exists(folder / "pytorch_model.bin") || exists(folder / "pytorch_model.bin.index.json");
  refuse("{}: has no model.safetensors.{}", folder.string(),
         pickled ? " Its weights are pickled: load the model in transformers and call save_pretrained."
                 : " If it lies in the Hugging Face cache, `hf download` with its name completes it.");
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

// Checkpoints that came from TensorFlow call a norm's weight and bias gamma and beta.
void rename_old_tensors(Tensors& stored) {
  std::vector<std::pair<std::string, std::string>> renamed;
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with("LayerNorm.gamma")) renamed.emplace_back(name, name.substr(0, name.rfind('.')) + ".weight");
    if (name.ends_with("LayerNorm.beta")) renamed.emplace_back(name, name.substr(0, name.rfind('.')) + ".bias");
  }
  for (const auto& [old_name, new_name] : renamed) {
    if (stored.emplace(new_name, stored.at(old_name)).second) stored.erase(old_name);
  }
}

Tensors::node_type take(Tensors& stored, const Parameter& wanted, const std::string& optional_prefix,
                        const Path& folder) {
  Tensors::node_type found = stored.extract(wanted.name);
  if (!found && wanted.name.starts_with(optional_prefix))
    found = stored.extract(wanted.name.substr(optional_prefix.size()));
  if (!found) refuse("{}: the weights lack {}, which this model needs.", folder.string(), wanted.name);
  const StoredTensor& tensor = found.mapped();
  const std::string path = tensor.file.path().string();
  if (!tensor.type)
    refuse("{}: {} is of type {}, but F32, BF16 or F16 is needed.", path, found.key(), tensor.type_name);
  if (tensor.shape != wanted.shape) {
    refuse("{}: {} has shape {}, but the model's config makes it {}.", path, found.key(), shown(tensor.shape),
           shown(wanted.shape));
  }
  return found;
}

}  // namespace

StoredWeights::StoredWeights(const Path& folder, const ModelDescription& description)
    : parameters_(description.model.parameters) {
  Tensors stored = open_tensors(folder);
  const std::vector<int>& head = description.task_head;
  if (!head.empty()) rename_old_tensors(stored);
  lacks_task_head_ =
      !head.empty() && std::ranges::none_of(head, [&](int index) { return stored.contains(parameters_[index].name); });
  int64_t largest = 0;
  for (Parameter& parameter : parameters_) {
    std::vector<StoredTensor>& parts = tensors_.emplace_back();
    if (lacks_task_head_ && std::ranges::count(head, std::ssize(tensors_) - 1) > 0) continue;
    for (const Parameter& wanted : tensors_of({parameter})) {
      const Tensors::node_type found = take(stored, wanted, description.optional_prefix, folder);
      if (head.empty()) (parameter.parts.empty() ? parameter.name : parameter.parts[parts.size()].name) = found.key();
      parts.push_back(found.mapped());
      if (wanted.elements() > largest) type_ = found.mapped().type.value_or(type_);
      largest = std::max(largest, wanted.elements());
    }
  }

  for (const auto& [name, tensor] : stored) {
    if (name == "lm_head.weight" && description.tied_head) {
      const Parameter& tied = parameters_[*description.tied_head];
      if (look_alike(tensor, tensors_[*description.tied_head].front(), tied.elements())) continue;
      refuse("{}: lm_head.weight differs from {}, but the model ties them. Set model.tie_word_embeddings to false.",
             tensor.file.path().string(), tied.name);
    }
    const auto ends_name = [&stored_name = name](const std::string& suffix) { return stored_name.ends_with(suffix); };
    if (std::ranges::none_of(description.ignored_suffixes, ends_name)) unused_.push_back(name);
  }
}

WeightSource StoredWeights::source(WeightSource fresh) const {
  return [this, fresh = std::move(fresh)](int parameter, int64_t first, std::span<float> values) {
    if (tensors_[parameter].empty())
      return fresh ? fresh(parameter, first, values) : void(std::ranges::fill(values, 0));
    for_parts(parameters_[parameter], first, std::ssize(values), [&](const PartRun& run) {
      tensors_[parameter][run.part].read(run.first, values.subspan(run.offset, run.count));
    });
  };
}

WeightsWriter::WeightsWriter(Path folder, std::vector<Parameter> parameters, DType type, int64_t shard_bytes)
    : folder_(std::move(folder)), parameters_(std::move(parameters)) {
  std::vector<std::vector<Parameter>> contents(1);
  int64_t in_shard = 0;
  int64_t total = 0;
  for (const Parameter& parameter : parameters_) {
    places_.emplace_back();
    for (const Parameter& tensor : tensors_of({parameter})) {
      const int64_t bytes = tensor.elements() * size_of(type);
      if (in_shard > 0 && in_shard + bytes > shard_bytes) {
        contents.emplace_back();
        in_shard = 0;
      }
      places_.back().push_back({contents.size() - 1, static_cast<int>(contents.back().size())});
      contents.back().push_back(tensor);
      in_shard += bytes;
      total += bytes;
    }
  }
  index_["metadata"]["total_size"] = total;
  for (const std::vector<Parameter>& tensors : contents) {
    const std::string name = contents.size() == 1
                                 ? "model.safetensors"
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", shards_.size() + 1, contents.size());
    shards_.emplace_back(folder_ / name, tensors, type);
    for (const Parameter& tensor : tensors) index_["weight_map"][tensor.name] = name;
  }
}

void WeightsWriter::write(int parameter, int64_t first, std::span<const float> values) {
  for_parts(parameters_[parameter], first, std::ssize(values), [&](const PartRun& run) {
    const Place& place = places_[parameter][run.part];
    shards_[place.shard].write(place.tensor, run.first, values.subspan(run.offset, run.count));
  });
}

void WeightsWriter::finish() const {
  for (const SafetensorsWriter& shard : shards_) shard.finish();
  if (shards_.size() > 1) write_json(folder_ / "model.safetensors.index.json", index_);
}

void write_model_config(const Path& folder, const ModelDescription& description, DType type) {
  Json config = description.config;
  config["dtype"] = config["torch_dtype"] = torch_names.at(static_cast<size_t>(type));  // transformers 5, and 4
  write_json(folder / "config.json", config);
}

DType declared_type(const Path& folder) {
  const Json name = read_json_object(folder / "config.json").value("dtype", Json());
  const auto* const found = std::ranges::find_if(torch_names, [&](const char* known) { return name == known; });
  return found == torch_names.end() ? DType::fp32 : static_cast<DType>(found - torch_names.begin());
}

std::vector<int32_t> end_tokens_in(const Path& file) {
  std::vector<int32_t> tokens;
  if (!exists(file)) return tokens;
  // A single value is walked as a list of one, and null as an empty one.
  for (const Json& value : read_json_object(file).value("eos_token_id", Json())) {
    const int64_t id = as_integer(value).value_or(-1);
    if (id < 0 || id > INT32_MAX) refuse("{}: eos_token_id has {}, which is no id.", file.string(), shown(value));
    tokens.push_back(static_cast<int32_t>(id));
  }
  return tokens;
}

void declare_end_token(const Path& folder, int32_t token) {
  for (const Path& file : {folder / "config.json", folder / "generation_config.json"}) {
    std::vector<int32_t> tokens = end_tokens_in(file);
    if (!exists(file) || std::ranges::count(tokens, token) > 0) continue;
    tokens.insert(tokens.begin(), token);
    Json config = read_json_object(file);
    config["eos_token_id"] = file.filename() == "config.json" ? Json(token) : Json(tokens);
    config.erase("_from_model_config");  // or transformers may take the model's config instead
    write_json(file, config);
  }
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
