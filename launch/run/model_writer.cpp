#include "launch/run/model_writer.h"

namespace shardwise {

ModelWriter::ModelWriter(std::vector<Parameter> tensors, WeightsWriter writer)
    : tensors_(std::move(tensors)), begun_(tensors_.size()), writer_(std::move(writer)) {
  for (int number = 0; number < std::ssize(tensors_); ++number) numbers_[tensors_[number].name] = number;
}

ModelWriter ModelWriter::whole(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes) {
  std::vector<Parameter> tensors = tensors_of(model.merged_model().parameters);
  std::vector<Parameter> named = tensors;
  for (Parameter& tensor : named) tensor.name = model.name_in_base(tensor.name);
  return {std::move(tensors), WeightsWriter(folder, std::move(named), type, shard_bytes)};
}

ModelWriter ModelWriter::adapter(const Path& folder, const OpenModel& model, DType type) {
  std::vector<Parameter> tensors = tensors_of(model.tuned.parameters);
  std::erase_if(tensors, [](const Parameter& tensor) { return tensor.frozen; });
  std::vector<Parameter> named = tensors;
  for (Parameter& tensor : named) tensor.name = peft_name(tensor.name);
  // PEFT reads no shards.
  return {std::move(tensors), WeightsWriter(folder, std::move(named), type, INT64_MAX, adapter_weights_stem)};
}

void ModelWriter::write(const Parameter& parameter, int64_t first, std::span<const float> values) {
  for_parts(parameter, first, std::ssize(values), [&](const PartRun& run) {
    const int number = numbers_.at(parameter.tensor_name(run.part));
    begun_[number] = true;
    writer_.write(number, run.first, values.subspan(run.offset, run.count));
  });
}

void ModelWriter::finish_with(const TensorSources& rest) {
  const WeightSource source = by_parameter(tensors_, rest);
  for (int number = 0; number < std::ssize(tensors_); ++number) {
    if (!begun_[number])
      read_in_runs(source, number, tensors_[number].elements(), std::bind_front(&WeightsWriter::write, &writer_));
  }
  writer_.finish();
}

void make_peft_folder(const Path& folder) {
  publish(folder / "config.json", folder / base_config_name);
  if (!exists(folder / base_note_name)) return;
  BaseNote note = read_base_note(folder / base_note_name);
  note.folder.clear();
  note.write(folder);
}

}  // namespace shardwise
