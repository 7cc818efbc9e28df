#include "sharding/training/checkpoint_writer.h"

#include <tuple>

#include "runtime/error.h"
#include "runtime/io/safetensors.h"
#include "sharding/training/manifest.h"

namespace shardwise {
namespace {

Json entry_of(int64_t bytes, const std::string& checksum, bool holds_state) {
  return {{"bytes", bytes}, {"checksum", checksum}, {"holds_state", holds_state}};
}

// Writes this rank's shard of each bucket, as one piece for each state of each tensor that it touches, and returns the
// file's entry in the manifest. The pieces lie in the order in which the engine hands them over, so the file is hashed
// as it grows.
Json write_shard(const Path& path, const Job& job, const std::function<void(const StateSink&)>& read_state) {
  struct Piece {
    int index;
    int64_t first;
    int64_t block;
  };
  std::map<std::tuple<std::string_view, int, size_t>, Piece> places;  // by state, parameter and part
  std::vector<Parameter> pieces;
  std::vector<DType> types;
  for (size_t index = 0; index < job.layout.buckets.size(); ++index) {
    for (const StoredState& state : job.storage[index].states) {
      const Bucket bucket = job.layout.buckets[index].in_blocks(state.block);
      const auto add_pieces = [&](int parameter, int64_t first, int64_t /*offset*/, int64_t count) {
        const std::vector<Parameter> tensors = tensors_of({job.model.parameters[parameter]});
        for_state_parts(job.model.parameters[parameter], state.block, first, count, [&](const PartRun& run) {
          places[{state.name, parameter, run.part}] = {static_cast<int>(pieces.size()), run.first, state.block};
          pieces.push_back({fmt::format("{}/{}@{}", state.name, tensors[run.part].name, run.first), {run.count}});
          types.push_back(state.type);
        });
      };
      bucket.for_runs(job.slot() * bucket.shard, bucket.shard, add_pieces);
    }
  }
  SafetensorsWriter writer(path, pieces, types, /*hashed=*/true);
  read_state([&](std::string_view state, int parameter, int64_t first, const Tensor& values) {
    const int64_t block = places.lower_bound({state, parameter, 0})->second.block;
    for_state_parts(job.model.parameters[parameter], block, first, values.columns, [&](const PartRun& run) {
      const Piece& piece = places.at({state, parameter, run.part});
      writer.write(piece.index, run.first - piece.first, values.column_range(run.offset, run.count));
    });
  });
  writer.finish();
  return entry_of(writer.bytes(), writer.digest(), /*holds_state=*/true);
}

// By tensor: what tells a reader which file has an element, so that it need not open the others.
std::map<std::string, Json> splits_of(const Job& job) {
  std::map<std::string, Json> splits;
  for (const Bucket& bucket : job.layout.buckets) {
    for (const Bucket::Entry& entry : bucket.entries) {
      const Parameter& parameter = job.model.parameters[entry.parameter];
      const std::vector<Parameter> tensors = tensors_of({parameter});
      for_parts(parameter, 0, entry.count, [&](const PartRun& run) {
        splits[tensors[run.part].name] = {{"offset", entry.offset + run.offset}, {"per_file", bucket.shard}};
      });
    }
  }
  return splits;
}

Json manifest_of(const Job& job, const CheckpointContent& content, Json files) {
  const std::vector<Parameter> own = tensors_of(job.model.parameters);
  const std::map<std::string, Json> splits = splits_of(job);
  Json tensors = Json::array();
  for (const Parameter& tensor : own) {
    if (tensor.frozen) continue;
    tensors.push_back({{"name", tensor.name},
                       {"exported_name", content.exported_name(tensor.name)},
                       {"shape", tensor.shape},
                       {"split", splits.at(tensor.name)}});
  }
  const TrainingState& state = content.state;
  Json manifest = {{"format_version", checkpoint_format},
                   {"step", state.step},
                   {"updates", state.updates},
                   {"samples", state.samples},
                   {"tokens", state.tokens},
                   {"skipped_in_a_row", state.skipped_in_a_row},
                   {"loss_scale", nullptr},
                   {"states", state_names(job.storage)},
                   {"tensors", tensors},
                   {"files", std::move(files)},
                   {"notes", content.notes}};
  if (const auto& scale = state.loss_scale) {
    manifest["loss_scale"] = {
        {"scale", scale->scale}, {"patience", scale->hysteresis_left}, {"clean_steps", scale->clean_steps}};
  }
  return manifest;
}

}  // namespace

CheckpointWriter::CheckpointWriter(const Path& folder, Engine& engine, Communicator& communicator,
                                   CheckpointContent content, CheckpointHooks hooks)
    : partial_(partial_name(folder)),
      job_(engine.job()),
      communicator_(communicator),
      content_(std::move(content)),
      hooks_(std::move(hooks)) {
  engine.finish();
  together([&] {
    if (communicator.rank() != 0) return;
    create_directory(partial_);
    if (content_.add_files) content_.add_files(partial_);
    for (const Path& path : std::filesystem::directory_iterator(partial_))
      files_[path.filename()] =
          entry_of(static_cast<int64_t>(file_size(path)), hash_of(SteadyFile(path)), /*holds_state=*/false);
  });
  std::function<void(const StateSink&)> read_state;
  together([&] { read_state = engine.state_reader(); });
  start(
      [this, read_state] { return json_text(write_shard(partial_ / shard_file_name(job_.slot()), job_, read_state)); });
}

bool CheckpointWriter::advance() {
  std::string entry;
  together([&] { entry = work_.get(); });
  if (std::exchange(publishing_, true)) {
    hooks_.when_agreed();
    return true;
  }
  start([this, entries = communicator_.all_gather_text(entry)] {
    if (job_.rank != 0) return std::string();
    const Path folder = hooks_.locate();
    partial_ = partial_name(folder);
    for (int slot = 0; slot < job_.ranks; ++slot)
      files_[shard_file_name(slot)] = parse_own_json(entries[job_.teams.all.owners[slot]]);
    write_file(partial_ / manifest_name, sealed(manifest_of(job_, content_, files_)));  // syncs the folder too
    publish(partial_, folder);
    hooks_.when_safe();
    return std::string();
  });
  return false;
}

void CheckpointWriter::together(const std::function<void()>& work) const {
  try {
    fail_together(communicator_, work);
  } catch (const SharedError& error) {
    std::error_code ignored;
    if (job_.rank == 0) remove_all(partial_, ignored);  // the disk may be full
    throw SharedError(
        fmt::format("step {} could not be saved: {}\nEarlier checkpoints are intact, and the same command "
                    "resumes from the newest.",
                    content_.state.step, error.what()),
        /*bad_input=*/false);
  }
}

// Without background saves, the work is put off until advance() asks for its result.
void CheckpointWriter::start(std::function<std::string()> work) {
  busy_ = true;
  work_ = std::async(job_.strategy.save_in_background ? std::launch::async : std::launch::deferred,
                     [this, work = std::move(work)] {
                       std::packaged_task task(work);
                       task();
                       busy_ = false;  // after a failure too, so that the next step reports it
                       return task.get_future().get();
                     });
}

}  // namespace shardwise
