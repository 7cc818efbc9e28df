#include "sharding/training/checkpoint.h"

#include <algorithm>

#include "sharding/optimizer/adamw.h"
#include "sharding/training/manifest.h"

namespace shardwise {
namespace {

int64_t count_at(const Json& object, const char* key) {
  const int64_t count = as_integer(object.at(key)).value_or(-1);
  if (count < 0 || count > int64_t{1} << 60) refuse("{} is {}", key, shown(object.at(key)));
  return count;
}

}  // namespace

Checkpoint::Checkpoint(Path folder) : folder_(std::move(folder)) {
  const std::string name = (folder_ / manifest_name).string();
  Json manifest;
  try {
    const std::string text = read_file(name, 1 << 30);
    if (!is_sealed(text)) refuse("{}: does not match its checksum.", name);
    manifest = parse_json(text, name);
  } catch (const InputError& error) {
    throw DamagedCheckpoint(error.what());
  }
  const Json version = manifest.value("format_version", Json());
  if (const int64_t number = as_integer(version).value_or(0); number < 1 || number > checkpoint_format) {
    refuse("{}: has format version {}, and this shardwise reads only 1 to {}. Use a later one.", name, shown(version),
           checkpoint_format);
  }
  try {
    read_manifest(manifest);
  } catch (const std::exception& error) {
    throw DamagedCheckpoint(fmt::format("{}: is not as shardwise writes it: {}.", name, error.what()));
  }
}

void Checkpoint::read_manifest(const Json& manifest) {
  state_ = {count_at(manifest, "step"), count_at(manifest, "updates"), count_at(manifest, "samples"),
            count_at(manifest, "skipped_in_a_row")};
  if (const Json& scale = manifest.at("loss_scale"); !scale.is_null()) {
    state_.loss_scale = {scale.at("scale"), count_at(scale, "patience"), count_at(scale, "clean_steps")};
  }
  if (manifest.contains("tokens")) state_.tokens = count_at(manifest, "tokens");
  notes_ = manifest.at("notes");
  // Before manifests listed their states, AdamW was the only optimizer.
  states_ = manifest.value("states", std::vector<std::string>{"master", "first_moment", "second_moment"});
  for (const auto& [name, entry] : manifest.at("files").get_ref<const Json::object_t&>()) {
    if (name.find('/') != std::string::npos) refuse("{} lies outside the folder", shown(name));
    files_[name] = {count_at(entry, "bytes"), entry.at("checksum"), entry.at("holds_state")};
  }
  for (const Json& entry : manifest.at("tensors")) {
    const TensorEntry& tensor =
        tensors_.emplace_back(TensorEntry{entry.at("name"), entry.at("exported_name"), entry.at("shape")});
    int64_t elements = 1;
    for (const int64_t size : tensor.shape) {
      if (size < 1 || __builtin_mul_overflow(elements, size, &elements)) refuse("{} has no valid shape", tensor.name);
    }
    if (!entry.contains("split")) continue;
    const Json& split = entry["split"];
    splits_[tensor.name] = {count_at(split, "offset"), std::max<int64_t>(1, count_at(split, "per_file"))};
  }
}

void Checkpoint::verify(int rank, int ranks) const {
  int index = 0;
  for (const auto& [name, entry] : files_) {
    if (index++ % ranks != rank) continue;
    try {
      const SteadyFile file(folder_ / name);
      if (file.size() != entry.bytes)
        refuse("{}: has {} bytes, but had {}.", file.path().string(), file.size(), entry.bytes);
      if (hash_of(file) != entry.checksum) refuse("{}: does not match its checksum.", file.path().string());
    } catch (const InputError& error) {
      throw DamagedCheckpoint(error.what());
    }
  }
}

std::vector<Parameter> Checkpoint::tensors(bool exported) const {
  std::vector<Parameter> all;
  all.reserve(tensors_.size());
  for (const TensorEntry& tensor : tensors_)
    all.push_back({exported ? tensor.exported_name : tensor.name, tensor.shape});
  return all;
}

std::vector<std::string> Checkpoint::files() const {
  std::vector<std::string> names{manifest_name};
  for (const auto& [name, entry] : files_) names.push_back(name);
  return names;
}

std::vector<std::string> Checkpoint::added_files() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : files_) {
    if (!entry.holds_state) names.push_back(name);
  }
  return names;
}

WeightSource Checkpoint::master_weights(const std::vector<Parameter>& parameters) const {
  return std::bind_front(optimizer_states(parameters, {}), master_state, /*block=*/1);
}

StateReader Checkpoint::optimizer_states(const std::vector<Parameter>& parameters,
                                         const std::vector<std::string>& states) const {
  const bool resizes = differ_in_moment_size(states_, states);
  for (const std::string& state : states) {
    if (std::ranges::count(states_, state) == 0 && !resizes) {
      refuse("{}: is of another optimizer, which had no state named {}. To start from its weights, use `export`.",
             folder_.string(), state);
    }
  }
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const TensorEntry& tensor : tensors_) shapes[tensor.name] = tensor.shape;
  for (const Parameter& tensor : tensors_of(parameters)) {
    if (tensor.frozen) continue;
    const auto found = shapes.extract(tensor.name);
    if (found && found.mapped() == tensor.shape) continue;
    refuse("{}: is of another model, where {} is {} and not {}.", folder_.string(), tensor.name,
           found ? shown(found.mapped()) : "missing", shown(tensor.shape));
  }
  if (!shapes.empty()) refuse("{}: is of another model, which also has {}.", folder_.string(), shapes.begin()->first);

  std::set<std::string> files;
  for (const auto& [name, entry] : files_) {
    if (entry.holds_state) files.insert(name);
  }
  const auto pieces = std::make_shared<CheckpointPieces>(folder_, std::move(files), splits_);
  const StateReader stored = [pieces, parameters](std::string_view state, int64_t block, int index, int64_t first,
                                                  std::span<float> values) {
    const Parameter& parameter = parameters[index];
    for_state_parts(parameter, block, first, std::ssize(values), [&](const PartRun& run) {
      pieces->read(state, block, parameter.tensor_name(run.part), run.first, values.subspan(run.offset, run.count));
    });
  };
  return resizes ? with_resized_moments(stored, parameters) : stored;
}

}  // namespace shardwise
