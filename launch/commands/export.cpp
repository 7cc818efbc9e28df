// `shardwise export`: writes a checkpoint's master weights as a Hugging Face folder, a slice at a time.
#include "launch/commands/commands.h"
#include "models/hf/folder.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

void export_command(const Request& request, int /*cores*/, Console& console) {
  const Path checkpoint_folder = request.checkpoint;
  if (!exists(checkpoint_folder / "manifest.json")) {
    refuse("{}: is no checkpoint, since it has no manifest.json. Name a folder such as OUTPUT_DIR/checkpoint-500.",
           checkpoint_folder.string());
  }
  Path target = weakly_canonical(absolute(Path(request.output)));
  if (!target.has_filename()) target = target.parent_path();
  if (exists(target) && !(is_directory(target) && is_empty(target)))
    refuse("{}: exists already. Name a new folder.", target.string());
  const Checkpoint checkpoint(checkpoint_folder);
  checkpoint.verify(0, 1);
  const std::vector<Parameter> tensors = checkpoint.tensors(/*exported=*/false);
  const WeightSource master = checkpoint.source(tensors, {master_state}).at(master_state);
  const Json& notes = checkpoint.notes();
  const Json::json_pointer shard_size("/config/max_shard_size");
  const int64_t shard_bytes =
      (notes.contains(shard_size) ? as_integer(notes[shard_size]) : std::nullopt).value_or(usual_shard_bytes);

  const Path partial = partial_name(target);
  std::error_code error;
  if (!create_directories(partial, error)) {
    refuse("{}: {}.", partial.string(),
           error ? "cannot be made: " + error.message() : "is left from an export that did not finish. Remove it");
  }
  try {
    for (const std::string& name : checkpoint.added_files())
      write_file(partial / name, read_file(checkpoint_folder / name, INT32_MAX));
    WeightsWriter writer(partial, checkpoint.tensors(/*exported=*/true), declared_type(partial), shard_bytes);
    for (int index = 0; index < std::ssize(tensors); ++index) {
      read_in_runs(master, index, tensors[index].elements(), std::bind_front(&WeightsWriter::write, &writer));
    }
    writer.finish();
    publish(partial, target);
  } catch (const std::exception&) {
    remove_all(partial, error);
    throw;
  }
  console.line(fmt::format("Exported step {} to {}.", checkpoint.state().step, target.string()));
}

}  // namespace shardwise
