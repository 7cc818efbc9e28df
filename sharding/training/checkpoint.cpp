#include "sharding/training/checkpoint.h"

#include <algorithm>
#include <tuple>

#include "runtime/io/hash.h"

namespace shardwise {
namespace {

// A checkpoint of version 2 leaves the frozen tensors out. One that has all tensors is still written as version 1,
// which earlier releases read.
constexpr int whole_model_version = 1;
constexpr int trained_part_version = 2;
constexpr const char* manifest_name = "manifest.json";

// The manifest's first member is a checksum of all the text after it. That holds for every version.
constexpr std::string_view manifest_opening = "{\"checksum\": \"";
constexpr size_t checksum_digits = 32;

std::string sealed(const Json& manifest) {
  const std::string rest = "\"," + json_text(manifest, /*indent=*/1).substr(1) + "\n";
  return std::string(manifest_opening) + Hash().add(rest).digest() + rest;
}

bool is_sealed(std::string_view text) {
  const size_t rest = manifest_opening.size() + checksum_digits;
  return text.size() > rest &&
         text.substr(0, rest) == std::string(manifest_opening) + Hash().add(text.substr(rest)).digest();
}

Json entry_of(const Path& path, const std::string& checksum, bool holds_state) {
  return {{"bytes", file_size(path)}, {"checksum", checksum}, {"holds_state", holds_state}};
}

// Writes this rank's shard of each bucket, as one piece for each state of each tensor that it touches, and returns the
// file's checksum. The pieces lie in the order in which the engine hands them over, so the file is hashed as it grows.
std::string write_shard(const Path& path, Engine& engine) {
  const Job& job = engine.job();
  struct Piece {
    int index;
    int64_t first;
  };
  std::map<std::tuple<std::string_view, int, size_t>, Piece> places;  // by state, parameter and part
  std::vector<Parameter> pieces;
  for (size_t index = 0; index < job.layout.buckets.size(); ++index) {
    const Bucket& bucket = job.layout.buckets[index];
    for (const OptimizerState& state : job.storage[index].states) {
      const auto add_pieces = [&](int parameter, int64_t first, int64_t /*offset*/, int64_t count) {
        const std::vector<Parameter> tensors = tensors_of({job.model.parameters[parameter]});
        for_parts(job.model.parameters[parameter], first, count, [&](const PartRun& run) {
          places[{state.name, parameter, run.part}] = {static_cast<int>(pieces.size()), run.first};
          pieces.push_back({fmt::format("{}/{}@{}", state.name, tensors[run.part].name, run.first), {run.count}});
        });
      };
      bucket.for_runs(job.rank * bucket.shard, bucket.shard, add_pieces);
    }
  }
  SafetensorsWriter writer(path, pieces, DType::fp32, /*hashed=*/true);
  StateSink sink;
  for (const std::string_view state : state_names(job.storage)) {
    sink[state] = [&, state](int parameter, int64_t first, std::span<const float> values) {
      for_parts(job.model.parameters[parameter], first, std::ssize(values), [&](const PartRun& run) {
        const Piece& piece = places.at({state, parameter, run.part});
        writer.write(piece.index, run.first - piece.first, values.subspan(run.offset, run.count));
      });
    };
  }
  engine.save_state(sink);
  writer.finish();
  return writer.digest();
}

Json manifest_of(const Model& model, const CheckpointContent& content, Json files) {
  const std::vector<Parameter> own = tensors_of(model.parameters);
  Json tensors = Json::array();
  for (size_t index = 0; index < own.size(); ++index) {
    if (own[index].frozen) continue;
    const std::string& name = own[index].name;
    tensors.push_back({{"name", name}, {"exported_name", content.exported_name(name)}, {"shape", own[index].shape}});
  }
  const TrainingState& state = content.state;
  Json manifest = {{"format_version", tensors.size() == own.size() ? whole_model_version : trained_part_version},
                   {"step", state.step},
                   {"updates", state.updates},
                   {"samples", state.samples},
                   {"skipped_in_a_row", state.skipped_in_a_row},
                   {"loss_scale", nullptr},
                   {"tensors", tensors},
                   {"files", std::move(files)},
                   {"notes", content.notes}};
  if (const auto& scale = state.loss_scale) {
    manifest["loss_scale"] = {
        {"scale", scale->scale}, {"patience", scale->hysteresis_left}, {"clean_steps", scale->clean_steps}};
  }
  return manifest;
}

int64_t count_at(const Json& object, const char* key) {
  const int64_t count = as_integer(object.at(key)).value_or(-1);
  if (count < 0 || count > int64_t{1} << 60) refuse("{} is {}", key, shown(object.at(key)));
  return count;
}

// The pieces of one state of one tensor, by their first element.
using Pieces = std::map<int64_t, StoredTensor>;

void read_pieces(const Pieces& pieces, int64_t first, std::span<float> values) {
  for (auto piece = std::prev(pieces.upper_bound(first)); !values.empty(); ++piece) {
    const int64_t count = std::min(std::ssize(values), piece->first + piece->second.shape.front() - first);
    piece->second.read(first - piece->first, values.first(count));
    values = values.subspan(count);
    first += count;
  }
}

// Takes the tensor's pieces out of `stored`, from its first element to its last.
Pieces take_pieces(std::map<std::string, StoredTensor>& stored, std::string_view state, const Parameter& tensor,
                   const Path& folder) {
  Pieces pieces;
  for (int64_t first = 0; first < tensor.elements();) {
    const auto piece = stored.extract(fmt::format("{}/{}@{}", state, tensor.name, first));
    if (!piece || piece.mapped().type != DType::fp32 || piece.mapped().shape.size() != 1) {
      throw DamagedCheckpoint(
          fmt::format("{}: lacks element {} of the {} of {}.", folder.string(), first, state, tensor.name));
    }
    first += pieces.emplace(first, piece.mapped()).first->second.shape.front();
  }
  return pieces;
}

}  // namespace

int64_t checkpoint_bytes(const Job& job) {
  int64_t bytes = 0;
  for (size_t index = 0; index < job.storage.size(); ++index) {
    for (const OptimizerState& state : job.storage[index].states)
      bytes += job.layout.buckets[index].elements * size_of(state.type);
  }
  return bytes;
}

void write_checkpoint(const Path& folder, Engine& engine, Communicator& communicator,
                      const CheckpointContent& content) {
  const Path partial = partial_name(folder);
  const auto name_of_rank = [](size_t rank) { return fmt::format("rank-{:05}.safetensors", rank); };
  const bool leads = communicator.rank() == 0;
  engine.finish();
  try {
    Json files = Json::object();
    fail_together(communicator, [&] {
      if (!leads) return;
      create_directory(partial);
      if (content.add_files) content.add_files(partial);
      for (const Path& path : std::filesystem::directory_iterator(partial))
        files[path.filename()] = entry_of(path, hash_of(SteadyFile(path)), /*holds_state=*/false);
    });
    std::string own;
    fail_together(communicator, [&] {
      const Path path = partial / name_of_rank(communicator.rank());
      const std::string checksum = write_shard(path, engine);
      own = entry_of(path, checksum, /*holds_state=*/true).dump();
    });
    const std::vector<std::string> entries = communicator.all_gather_text(own);
    fail_together(communicator, [&] {
      if (!leads) return;
      for (size_t rank = 0; rank < entries.size(); ++rank) files[name_of_rank(rank)] = Json::parse(entries[rank]);
      write_file(partial / manifest_name,
                 sealed(manifest_of(engine.job().model, content, files)));  // syncs the folder too
      publish(partial, folder);
    });
  } catch (const SharedError& error) {
    std::error_code ignored;
    if (leads) remove_all(partial, ignored);  // the disk may be full
    throw SharedError(
        fmt::format("step {} could not be saved: {}\nEarlier checkpoints are intact, and the same command "
                    "resumes from the newest.",
                    content.state.step, error.what()),
        /*bad_input=*/false);
  }
}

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
  if (version != whole_model_version && version != trained_part_version) {
    refuse("{}: has format version {}, and this shardwise reads only {} and {}. Use a later one.", name, shown(version),
           whole_model_version, trained_part_version);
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
  notes_ = manifest.at("notes");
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

StateSource Checkpoint::source(const std::vector<Parameter>& parameters,
                               const std::vector<std::string_view>& states) const {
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

  std::map<std::string, StoredTensor> stored;
  for (const auto& [name, entry] : files_) {
    if (entry.holds_state) stored.merge(open_safetensors(folder_ / name));
  }
  StateSource sources;
  for (const std::string_view state : states) {
    auto pieces = std::make_shared<std::vector<std::vector<Pieces>>>();  // by parameter and part
    for (const Parameter& parameter : parameters) {
      pieces->emplace_back();
      if (parameter.frozen) continue;
      for (const Parameter& tensor : tensors_of({parameter}))
        pieces->back().push_back(take_pieces(stored, state, tensor, folder_));
    }
    sources[state] = [pieces, parameters](int index, int64_t first, std::span<float> values) {
      for_parts(parameters[index], first, std::ssize(values), [&](const PartRun& run) {
        read_pieces((*pieces)[index].at(run.part), run.first, values.subspan(run.offset, run.count));
      });
    };
  }
  return sources;
}

}  // namespace shardwise
