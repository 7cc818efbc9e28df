// `shardwise export`: makes a folder like final/ of a checkpoint, or merges an adapter into its base. It goes a slice
// at a time, and so needs little memory.
#include <algorithm>

#include "data/tokenizer/tokenizer.h"
#include "launch/commands/commands.h"
#include "launch/run/model_writer.h"
#include "launch/run/new_folder.h"
#include "launch/run/session.h"
#include "launch/run/update_probe.h"
#include "models/hf/text_files.h"

namespace shardwise {
namespace {

int64_t shard_bytes_of(const std::optional<Checkpoint>& checkpoint) {
  const Json::json_pointer key("/config/max_shard_size");
  if (!checkpoint || !checkpoint->notes().contains(key)) return usual_shard_bytes;
  return as_integer(checkpoint->notes()[key]).value_or(usual_shard_bytes);
}

DType exported_type(const ExportOptions& request, DType usual) {
  return request.type.empty() ? usual : type_named(request.type);
}

// For a checkpoint that holds all of final/, be that a whole model or an adapter. It needs neither the base nor to know
// the model.
void copy_checkpoint(const Checkpoint& checkpoint, const ExportOptions& request, const Path& folder) {
  checkpoint.verify(0, 1);
  for (const std::string& name : checkpoint.added_files())
    write_file(folder / name, read_file(checkpoint.folder() / name, INT32_MAX));
  const DType type = exported_type(request, declared_type(folder / "config.json"));
  if (!request.type.empty()) write_model_config(folder, {.config = read_json_object(folder / "config.json")}, type);
  const bool is_adapter = exists(folder / adapter_config_name);
  WeightsWriter writer(folder, checkpoint.tensors(/*exported=*/true), type,
                       is_adapter ? INT64_MAX : shard_bytes_of(checkpoint),
                       is_adapter ? adapter_weights_stem : "model");
  const std::vector<Parameter> tensors = checkpoint.tensors(/*exported=*/false);
  const WeightSource master = checkpoint.master_weights(tensors);
  for (int index = 0; index < std::ssize(tensors); ++index)
    read_in_runs(master, index, tensors[index].elements(), std::bind_front(&WeightsWriter::write, &writer));
  writer.finish();
  if (is_adapter) make_peft_folder(folder);
}

void copy_text_files(const OpenModel& model, const Path& folder) {
  const Path from = model.description.folder.value_or("");
  for (const auto& [name, content] : read_tokenizer_files(from)) write_file(folder / name, content);
  if (const char* more = "additional_chat_templates"; exists(from / more))
    std::filesystem::copy(from / more, folder / more);
  for (const std::optional<Path>& its : {model.source.base, model.source.trained}) {
    if (its && exists(*its / generation_config_name))
      write_file(folder / generation_config_name, read_text(*its / generation_config_name));
  }
}

// An adapter from PEFT may have a tokenizer with another end token than its base's generation_config.json has.
void declare_adapter_end_token(const OpenModel& model, const Path& folder) {
  const ModelDescription& description = model.description;
  if (description.folder != model.source.trained || !exists(folder / "tokenizer.json")) return;
  try {
    const std::optional<int32_t> end = Tokenizer::open(folder, std::nullopt).end_token();
    if (end && *end < description.vocabulary) declare_end_token(folder, *end, /*keeps_others=*/true);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a tokenizer that shardwise cannot run is only copied
  }
}

// Returns a sentence on the weights' type, or nothing.
std::string write_whole_model(const OpenModel& model, const ExportOptions& request, const Path& folder) {
  // An adapter's update is often smaller than the spacing of its base's 16-bit values.
  const DType type =
      exported_type(request, model.tuning.adapter ? DType::fp32 : declared_type(model.source.config.value_or("")));
  ModelDescription description = model.description;
  for (const char* key : {"/tie_word_embeddings", "/text_config/tie_word_embeddings"}) {
    const Json::json_pointer place(key);
    if (model.tuning.unties_head && (place.parent_pointer().empty() || description.config.contains(place)))
      description.config[place] = false;
  }
  write_model_config(folder, description, type);
  copy_text_files(model, folder);
  declare_adapter_end_token(model, folder);
  const TensorSources merged = model.merged_tensors(/*seed=*/0);
  ModelWriter::whole(folder, model, type, shard_bytes_of(model.source.checkpoint), /*seed=*/0).finish_with(merged);
  if (!model.base) return "";
  if (model.copies_base_files()) copy_other_files(model.source.base.value_or(""), folder);
  const std::vector<Parameter>& plain = model.description.model.parameters;
  UpdateProbe probe(tensors_of(plain), by_tensor(plain, model.base->source()), DType::fp32);
  probe.sample(merged);
  return probe.describe_rounding(type, model.base->type(), "--dtype");
}

Path find_export_source(const ExportOptions& request) {
  const Path folder =
      request.merge ? require_model_folder("the adapter", request.source, Needs::weights) : Path(request.source);
  if (exists(folder / "manifest.json") || (request.merge && is_peft_folder(folder))) return folder;
  if (is_peft_folder(folder)) refuse("{}: is an adapter. To add it into its base, pass --merge.", folder.string());
  refuse("{}: is no checkpoint, since it has no manifest.json{}. Name a folder such as OUTPUT_DIR/checkpoint-500.",
         folder.string(), request.merge ? ", and no adapter" : "");
}

}  // namespace

void export_command(const ExportOptions& request, const Caller& caller, Console& console) {
  const Path source = find_export_source(request);
  if (exists(source / session_note_name)) {
    refuse("{}: is of a program's own module. Call engine.load and engine.export in that program.", source.string());
  }
  const Path target = new_folder_named(request.output);

  const bool needs_base = exists(source / adapter_config_name) ? request.merge : exists(source / base_note_name);
  if (!needs_base) {
    if (const SavedModelOptions& saved = request.saved; !saved.base.empty() || !saved.quantization.empty())
      refuse("--base and --quantization are for an export that reads a base, as --merge of an adapter does.");
    const Checkpoint checkpoint(source);
    write_new_folder(target, [&](const Path& folder) { copy_checkpoint(checkpoint, request, folder); });
    return console.line(fmt::format("Exported step {} to {}.", checkpoint.state().step, target.string()));
  }
  const OpenModel model = open_saved_model(source, "export", request.saved, caller);
  for (const std::string& warning : model.warnings) console.warning(warning);
  std::string remark;
  write_new_folder(target, [&](const Path& folder) { remark = write_whole_model(model, request, folder); });
  if (!remark.empty()) console.line(remark);
  console.line(fmt::format("Merged {} with its base{}, into {}.", source.string(),
                           model.tuning.quantized.empty() ? "" : " as NF4 rounds it", target.string()));
}

}  // namespace shardwise
