#include "models/hf/folder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "models/bridge/bridge.h"
#include "runtime/error.h"
#include "runtime/tuning.h"

namespace shardwise {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

constexpr std::array torch_names{"float32", "bfloat16", "float16"};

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

bool are_equal(const StoredTensor& one, const TensorSource& other, const Parameter& wanted) {
  if (one.shape != wanted.shape || !one.type) return false;
  const int64_t elements = wanted.elements();
  std::vector<float> ours;
  std::vector<float> theirs;
  for (int64_t first = 0; first < elements; first += std::ssize(ours)) {
    ours.resize(std::min<int64_t>(elements - first, 1 << 18));
    theirs.resize(ours.size());
    one.read(first, ours);
    other(first, theirs);
    if (std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(float)) != 0) return false;
  }
  return true;
}

void rename_tensor(Tensors& stored, const std::string& from, const std::string& to) {
  if (!stored.contains(from) || stored.contains(to)) return;
  Tensors::node_type tensor = stored.extract(from);
  tensor.key() = to;
  stored.insert(std::move(tensor));
}

// Extends a table of tokens with rows that are the mean of the stored rows. A new token is then no likelier than the
// average old token.
TensorSource with_mean_rows(const StoredTensor& table) {
  const int64_t columns = table.shape.back();
  const int64_t elements = table.shape.front() * columns;
  const auto mean = std::make_shared<std::vector<double>>();
  return [=](int64_t first, std::span<float> values) {
    const int64_t stored = std::clamp<int64_t>(elements - first, 0, std::ssize(values));
    if (stored > 0) table.read(first, values.first(stored));
    if (stored < std::ssize(values) && mean->empty()) {
      mean->resize(columns);
      std::vector<float> row(columns);
      for (int64_t start = 0; start < elements; start += columns) {
        table.read(start, row);
        for (int64_t i = 0; i < columns; ++i) (*mean)[i] += row[i] / static_cast<double>(table.shape.front());
      }
    }
    for (int64_t i = stored; i < std::ssize(values); ++i)
      values[i] = static_cast<float>((*mean)[(first + i) % columns]);
  };
}

// The folder's name for a tensor, or nothing.
std::string stored_name(const Tensors& stored, const std::string& name, const ModelDescription& description) {
  if (stored.contains(name)) return name;
  const std::string& prefix = description.optional_prefix;
  std::string rest = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  for (const std::string& other : description.other_prefixes) {
    if (stored.contains(other + rest)) return other + rest;
  }
  if (!stored.contains(rest)) rest.clear();
  return rest;
}

// Of two names for one tensor, safetensors' save_model keeps the first in the alphabet, which is the head's.
void name_tied_head_as_embedding(Tensors& stored, const std::string& embedding, const ModelDescription& description) {
  if (stored_name(stored, embedding, description).empty())
    rename_tensor(stored, stored_name(stored, head_table_name, description), embedding);
}

// Fused experts as they are stored one by one: NUMBER.gate_proj.weight, then up_proj, for each of gate_up_proj.
Parameter one_by_one(const Parameter& fused) {
  const std::string module = fused.name.substr(0, fused.name.rfind('.'));
  const std::vector names =
      fused.name.ends_with(".gate_up_proj") ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"};
  Parameter split{.name = fused.name, .shape = {fused.shape[0] * fused.shape[1], fused.shape[2]}};
  for (int64_t expert = 0; expert < fused.shape[0]; ++expert) {
    for (const char* name : names)
      split.parts.push_back({fmt::format("{}.{}.{}.weight", module, expert, name), fused.shape[1] / std::ssize(names)});
  }
  return split;
}

Parameter stored_form(const Tensors& stored, Parameter tensor, bool has_experts, const ModelDescription& description,
                      const Path& folder) {
  const auto find = [&](std::string& name) {
    const std::string found = stored_name(stored, name, description);
    if (found.empty()) refuse("{}: the weights lack {}, which this model needs.", folder.string(), name);
    name = found;
  };
  if (has_experts && stored_name(stored, tensor.name, description).empty()) tensor = one_by_one(tensor);
  if (tensor.parts.empty()) find(tensor.name);
  for (Parameter::Part& part : tensor.parts) find(part.name);
  return tensor;
}

// Checkpoints that came from TensorFlow call a norm's weight and bias gamma and beta.
void rename_old_tensors(Tensors& stored) {
  std::vector<std::pair<std::string, std::string>> renamed;
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with("LayerNorm.gamma")) renamed.emplace_back(name, name.substr(0, name.rfind('.')) + ".weight");
    if (name.ends_with("LayerNorm.beta")) renamed.emplace_back(name, name.substr(0, name.rfind('.')) + ".bias");
  }
  for (const auto& [old_name, new_name] : renamed) rename_tensor(stored, old_name, new_name);
}

// A head for scores takes the place of the language head, and may take that of another classifier.
void drop_other_heads(Tensors& stored, const ModelDescription& description) {
  std::erase_if(stored, [&](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(head_table_name) || name == "embed_out.weight" || name.starts_with("qa_outputs.") ||
           (description.replaces_task_head && is_of_classifier(name));
  });
}

void check_shape(const Path& file, const std::string& name, const std::vector<int64_t>& shape,
                 const std::vector<int64_t>& wanted) {
  if (shape == wanted) return;
  refuse("{}: {} has shape {}, but the model's config makes it {}.", file.string(), name, shown(shape), shown(wanted));
}

}  // namespace

bool is_of_classifier(const std::string& tensor) {
  return tensor.starts_with("score.") || tensor.starts_with("classifier.");
}

bool has_model_weights(const Path& folder) {
  return exists(folder / "model.safetensors") || exists(folder / "model.safetensors.index.json");
}

StoredWeights::StoredWeights(const Path& folder, const ModelDescription& description)
    : all_(open_tensors(folder)), parameters_(description.model.parameters) {
  for (const auto& [name, tensor] : all_) files_.emplace(tensor.file.path(), tensor.file);
  if (description.bridged) {
    match_bridged(description);
  } else {
    match_built_in(std::exchange(all_, {}), description, folder);
  }
}

// The module knows how transformers renames and converts tensors, and has checked their shapes.
void StoredWeights::match_bridged(const ModelDescription& description) {
  if (description.has_scores()) drop_other_heads(all_, description);
  Json listed = Json::object();
  for (const auto& [name, tensor] : all_)
    listed[name] = {{"file", tensor.file.path().string()}, {"shape", tensor.shape}, {"type", tensor.type_name}};
  description.bridged->open(listed);
  const Json form = description.bridged->stored_form();
  unused_ = form.at("unexpected");
  for (const Parameter& parameter : parameters_) {
    if (description.has_scores() && is_of_classifier(parameter.name) && !all_.contains(parameter.name)) {
      lacks_task_head_ = true;
      tensors_.emplace_back();
      continue;
    }
    if (!form.at("renamed").contains(parameter.name)) {
      tensors_.push_back({std::bind_front(&BridgedModule::read, description.bridged, parameter.name, /*seed=*/0)});
      continue;
    }
    const std::string name = form["renamed"][parameter.name].front();
    Tensors one{{name, all_.at(name)}};
    if (std::vector<int64_t>& shape = one.at(name).shape; shape.empty()) shape = {1};
    tensors_.push_back({take_plain(one, name, parameter, description.may_grow && parameter.is_table)});
  }
}

void StoredWeights::match_built_in(Tensors stored, const ModelDescription& description, const Path& folder) {
  const std::vector<int>& head = description.task_head;
  if (!head.empty()) rename_old_tensors(stored);
  if (!description.stored_head_name.empty()) rename_tensor(stored, description.stored_head_name, head_table_name);
  if (description.tied_head || description.has_scores())
    name_tied_head_as_embedding(stored, parameters_[description.tied_head.value_or(0)].name, description);
  if (description.has_scores()) drop_other_heads(stored, description);
  std::vector<int> fresh;
  const auto lacks = [&](const std::vector<int>& some) {
    const auto is_stored = [&](int index) {
      return !stored_name(stored, parameters_[index].name, description).empty();
    };
    if (some.empty() || std::ranges::any_of(some, is_stored)) return false;
    fresh.insert(fresh.end(), some.begin(), some.end());
    return true;
  };
  lacks_task_head_ = lacks(head);
  lacks_pooler_ = lacks(description.pooler);
  std::map<std::string, Projection> projections;
  for (const Projection& projection : projections_of(description.model)) projections[projection.weight()] = projection;
  for (Parameter& parameter : parameters_) {
    std::vector<TensorSource>& parts = tensors_.emplace_back();
    if (std::ranges::count(fresh, std::ssize(tensors_) - 1) > 0) continue;
    for (const Parameter& wanted : tensors_of({parameter})) {
      const Projection& projection = projections[wanted.name];
      const Parameter& form = forms_[wanted.name] =
          stored_form(stored, wanted, projection.experts > 0, description, folder);
      if (head.empty()) (parameter.parts.empty() ? parameter.name : parameter.parts[parts.size()].name) = form.name;
      const bool is_table = &parameter == parameters_.data() || wanted.name == head_table_name;
      parts.push_back(take_tensor(stored, form, projection.conv1d, description.may_grow && is_table));
    }
  }
  keeps_stored_names_ = head.empty();
  note_unused(stored, description);
}

TensorSource StoredWeights::take_tensor(Tensors& stored, const Parameter& form, bool conv1d, bool may_grow) {
  std::vector<TensorSource> parts;
  for (const Parameter& part : tensors_of({form})) {
    const TensorSource packed = take_packed(stored, part.name, part, conv1d);
    parts.push_back(packed ? packed : take_plain(stored, part.name, part, may_grow));
  }
  if (parts.size() == 1) return parts.front();
  return [form, parts](int64_t first, std::span<float> values) {
    for_parts(form, first, std::ssize(values),
              [&](const PartRun& run) { parts[run.part](run.first, values.subspan(run.offset, run.count)); });
  };
}

TensorSource StoredWeights::take_plain(Tensors& stored, const std::string& name, const Parameter& wanted,
                                       bool may_grow) {
  const StoredTensor tensor = stored.extract(name).mapped();
  if (!tensor.type)
    refuse("{}: {} is of type {}, but F32, BF16 or F16 is needed.", tensor.file.path().string(), name,
           tensor.type_name);
  const bool grows = may_grow && tensor.shape.size() == 2 && tensor.shape.front() > 0 &&
                     tensor.shape.front() != wanted.shape.front() && tensor.shape.back() == wanted.shape.back();
  if (!grows) check_shape(tensor.file.path(), name, tensor.shape, wanted.shape);
  if (wanted.elements() > largest_) type_ = tensor.type.value_or(type_);
  largest_ = std::max(largest_, wanted.elements());
  return grows ? with_mean_rows(tensor) : std::bind_front(&StoredTensor::read, tensor);
}

TensorSource StoredWeights::take_packed(Tensors& stored, const std::string& name, const Parameter& wanted,
                                        bool conv1d) {
  const std::optional<StoredNf4> tensor = StoredNf4::take(stored, name);
  if (!tensor) return {};
  const std::vector<int64_t> shape = conv1d ? std::vector(wanted.shape.rbegin(), wanted.shape.rend()) : wanted.shape;
  check_shape(tensor->path(), name, tensor->shape(), shape);
  packed_.emplace(wanted.name, *tensor);
  const TensorSource source = std::bind_front(&StoredNf4::read, *tensor);
  return conv1d ? transposed(source, shape[0], shape[1]) : source;
}

void StoredWeights::note_unused(const Tensors& stored, const ModelDescription& description) {
  const std::string head_name = stored_name(stored, head_table_name, description);
  const std::string embedding = parameters_.front().name;
  const std::string blocks = embedding.substr(0, embedding.rfind("embed_tokens")) + "layers.";
  for (const auto& [name, tensor] : stored) {
    if (name == head_name && description.tied_head) {
      Parameter tied = parameters_[*description.tied_head];
      if (description.may_grow && !tensor.shape.empty()) tied.shape.front() = tensor.shape.front();
      if (are_equal(tensor, tensors_[*description.tied_head].front(), tied)) continue;
      refuse("{}: lm_head.weight differs from {}, but the model ties them. Set model.tie_word_embeddings to false.",
             tensor.file.path().string(), tied.name);
    }
    const auto ends_name = [&whole = name](const std::string& suffix) { return whole.ends_with(suffix); };
    // A task's own head replaces those of pre-training.
    const bool is_old_head =
        !description.task_head.empty() && (name.starts_with("cls.") || name.find("pooler.") != std::string::npos);
    if (is_old_head || std::ranges::any_of(description.ignored_suffixes, ends_name)) continue;
    if (description.carries_other_tensors && !name.starts_with(blocks) && !is_of_classifier(name)) {
      carried_.emplace(name, tensor);
    } else {
      unused_.push_back(name);
    }
  }
}

Parameter StoredWeights::stored_as(const Parameter& tensor) const {
  const auto form = forms_.find(tensor.name);
  if (form == forms_.end() || !keeps_stored_names_) return tensor;
  return form->second;
}

// The blocks of experts that are stored one by one must also be those of the fused tensor.
bool StoredWeights::is_packed(const std::string& tensor) const {
  if (!forms_.contains(tensor)) return false;
  const Parameter& form = forms_.at(tensor);
  return std::ranges::all_of(tensors_of({form}), [&](const Parameter& part) {
    return packed_.contains(part.name) && (form.parts.empty() || part.elements() % Nf4Block::elements == 0);
  });
}

void StoredWeights::read_blocks(const std::string& tensor, int64_t first, int64_t count,
                                std::span<Nf4Block> blocks) const {
  const Parameter& form = forms_.at(tensor);
  for_parts(form, first, count, [&](const PartRun& run) {
    packed_.at(form.tensor_name(run.part))
        .read_blocks(run.first, blocks.subspan(nf4_blocks(run.offset), nf4_blocks(run.count)));
  });
}

std::vector<RawTensor> StoredWeights::carried() const {
  std::vector<RawTensor> all;
  all.reserve(carried_.size());
  for (const auto& [name, tensor] : carried_) all.push_back(RawTensor::of(name, tensor));
  return all;
}

bool StoredWeights::is_needed_for_export() const {
  return !carried_.empty() ||
         std::ranges::any_of(forms_, [](const auto& entry) { return !entry.second.parts.empty(); });
}

std::vector<SteadyFile> StoredWeights::files() const {
  std::vector<SteadyFile> all;
  all.reserve(files_.size());
  for (const auto& [path, file] : files_) all.push_back(file);
  return all;
}

WeightSource StoredWeights::source(WeightSource fresh) const {
  return [this, fresh = std::move(fresh)](int parameter, int64_t first, std::span<float> values) {
    if (tensors_[parameter].empty())
      return fresh ? fresh(parameter, first, values) : void(std::ranges::fill(values, 0));
    for_parts(parameters_[parameter], first, std::ssize(values), [&](const PartRun& run) {
      tensors_[parameter][run.part](run.first, values.subspan(run.offset, run.count));
    });
  };
}

WeightsWriter::WeightsWriter(Path folder, std::vector<Parameter> parameters, DType type, int64_t shard_bytes,
                             std::string stem, const std::vector<RawTensor>& raw)
    : folder_(std::move(folder)), stem_(std::move(stem)), type_(type), parameters_(std::move(parameters)) {
  struct Content {
    std::vector<Parameter> tensors;
    std::vector<RawTensor> raw;
    int64_t bytes = 0;
  };
  std::vector<Content> contents(1);
  int64_t total = 0;
  const auto with_room_for = [&](int64_t bytes) -> Content& {
    if (contents.back().bytes > 0 && contents.back().bytes + bytes > shard_bytes) contents.emplace_back();
    contents.back().bytes += bytes;
    total += bytes;
    return contents.back();
  };
  for (const Parameter& parameter : parameters_) {
    places_.emplace_back();
    for (const Parameter& tensor : tensors_of({parameter})) {
      std::vector<Parameter>& tensors = with_room_for(tensor.elements() * size_of(type)).tensors;
      places_.back().push_back({contents.size() - 1, static_cast<int>(tensors.size())});
      tensors.push_back(tensor);
    }
  }
  for (const RawTensor& tensor : raw) with_room_for(tensor.bytes).raw.push_back(tensor);
  index_["metadata"]["total_size"] = total;
  for (const Content& content : contents) {
    const std::string name =
        contents.size() == 1 ? stem_ + ".safetensors"
                             : fmt::format("{}-{:05}-of-{:05}.safetensors", stem_, shards_.size() + 1, contents.size());
    shards_.emplace_back(folder_ / name, content.tensors, type, content.raw);
    for (const Parameter& tensor : content.tensors) index_["weight_map"][tensor.name] = name;
    for (const RawTensor& tensor : content.raw) index_["weight_map"][tensor.name] = name;
  }
}

void WeightsWriter::write(int parameter, int64_t first, std::span<const float> values) {
  // The least magnitude that is rounded to infinity, by type.
  constexpr std::array overflows{std::numeric_limits<float>::infinity(), 0x1.ffp127F, 65520.0F};
  const auto overflows_type = [limit = overflows.at(static_cast<size_t>(type_))](float value) {
    return !(std::abs(value) < limit);
  };
  if (const auto bad = std::ranges::find_if(values, overflows_type); bad != values.end()) {
    throw std::runtime_error(
        fmt::format("{} has the value {:g}, so the model was not written. {}", parameters_[parameter].name, *bad,
                    std::isfinite(*bad) ? fmt::format("It does not fit {}: set save_dtype to fp32.", name_of(type_))
                                        : "The run has diverged: lower the learning rate."));
  }
  for_parts(parameters_[parameter], first, std::ssize(values), [&](const PartRun& run) {
    const Place& place = places_[parameter][run.part];
    shards_[place.shard].write(place.tensor, run.first, values.subspan(run.offset, run.count));
  });
}

void WeightsWriter::finish() {
  for (SafetensorsWriter& shard : shards_) shard.finish();
  if (shards_.size() > 1) write_json(folder_ / (stem_ + ".safetensors.index.json"), index_);
}

void copy_other_files(const Path& from, const Path& to) {
  // Weights in any format, and what describes them, would be those from before the training.
  constexpr std::array stale{
      ".safetensors", ".index.json", ".bin", ".pt",      ".pth",    ".ckpt",         ".gguf",
      ".onnx",        ".h5",         ".ot",  ".msgpack", ".tflite", "manifest.json", "adapter_config.json"};
  for (const Path& file : std::filesystem::directory_iterator(from)) {
    const std::string name = file.filename();
    const bool is_stale = std::ranges::any_of(stale, [&](const char* ending) { return name.ends_with(ending); });
    if (is_stale || name.starts_with('.') || !is_regular_file(file) || exists(to / name)) continue;
    copy_file(file, to / name);
    permissions(to / name, std::filesystem::perms::owner_write, std::filesystem::perm_options::add);
  }
}

void write_model_config(const Path& folder, const ModelDescription& description, DType type) {
  Json config = description.config;
  config.erase("_name_or_path");  // a path on the machine of whoever saved the source
  config["dtype"] = config["torch_dtype"] = torch_names.at(static_cast<size_t>(type));  // transformers 5, and 4
  for (const char* key : {"/text_config/dtype", "/text_config/torch_dtype"}) {
    if (const Json::json_pointer place(key); config.contains(place)) config[place] = config["dtype"];
  }
  write_json(folder / "config.json", config);
}

DType declared_type(const Path& config) {
  const Json name = read_json_object(config).value("dtype", Json());
  const auto* const found = std::ranges::find_if(torch_names, [&](const char* known) { return name == known; });
  return found == torch_names.end() ? DType::fp32 : static_cast<DType>(found - torch_names.begin());
}

}  // namespace shardwise
