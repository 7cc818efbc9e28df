#include "launch/run/model_writer.h"

#include <cstring>

namespace shardwise {
namespace {

// The tensors that are not trained parameters: the source folder's others, and the module's buffers.
std::vector<RawTensor> raw_tensors(const OpenModel& model, const Json& form, uint64_t seed) {
  std::vector<RawTensor> all;
  for (const std::string name : form.at("copied")) all.push_back(model.base->raw(name));
  for (const Json& given : form.at("given")) {
    const auto read = [module = model.description.bridged, name = given.at("own").get<std::string>(), seed,
                       held = std::string()](int64_t offset, std::span<std::byte> part) mutable {
      if (offset == 0) held = module->bytes_of(name, seed);
      std::memcpy(part.data(), held.data() + offset, part.size());
      if (offset + part.size() == held.size()) held = std::string();
    };
    all.push_back({given.at("name"), given.at("type"), given.at("shape"), given.at("bytes"), read});
  }
  return all;
}

}  // namespace

ModelWriter::ModelWriter(std::vector<Entry> entries, const std::vector<Parameter>& stored, WeightsWriter writer,
                         std::shared_ptr<const BridgedModule> module)
    : entries_(std::move(entries)), writer_(std::move(writer)), module_(std::move(module)) {
  for (int number = 0; number < std::ssize(entries_); ++number) own_numbers_[entries_[number].tensor.name] = number;
  for (int number = 0; number < std::ssize(stored); ++number) stored_numbers_[stored[number].name] = number;
}

ModelWriter ModelWriter::renaming(const Path& folder, const std::vector<Parameter>& tensors, const OpenModel& model,
                                  DType type, int64_t shard_bytes, bool is_adapter) {
  std::vector<Entry> entries;
  std::vector<Parameter> stored = tensors;
  for (Parameter& tensor : stored) {
    const Parameter own = tensor;
    tensor = is_adapter ? Parameter{model.exported_name(own.name), own.shape} : model.as_in_base(own);
    entries.push_back({own, {tensor.name}});
  }
  const std::vector<RawTensor> carried = model.base && !is_adapter ? model.base->carried() : std::vector<RawTensor>{};
  return {std::move(entries), stored,
          WeightsWriter(folder, stored, type, shard_bytes, is_adapter ? adapter_weights_stem : "model", carried)};
}

ModelWriter ModelWriter::bridged(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes,
                                 uint64_t seed) {
  const Json form = model.description.bridged->stored_form();
  const std::vector<Parameter> own = model.merged_model().parameters;
  std::vector<Parameter> stored;
  std::map<std::string, std::shared_ptr<Conversion>> conversions;
  for (const Json& group : form.at("converted")) {
    const auto conversion = std::make_shared<Conversion>();
    for (const std::string name : group.at("own")) conversions[name] = conversion;
    for (const auto& [name, shape] : group.at("stored").items()) stored.push_back({name, shape});
  }
  const std::set<std::string> scalars = form.at("scalars");
  std::vector<Entry> entries;
  for (const Parameter& tensor : own) {
    if (conversions.contains(tensor.name)) {
      entries.push_back({tensor, {}, conversions[tensor.name]});
      conversions[tensor.name]->missing_elements += tensor.elements();
      continue;
    }
    std::vector<std::string> names = form.at("renamed").value(tensor.name, std::vector{tensor.name});
    if (model.tuning.unties_head && tensor.name != head_table_name) {
      std::erase(names, head_table_name);
      if (names.empty()) names = {tensor.name};
    }
    for (const std::string& name : names)
      stored.push_back({name, scalars.contains(tensor.name) ? std::vector<int64_t>{} : tensor.shape});
    if (!names.empty()) entries.push_back({tensor, names});
  }
  const bool is_adapter = form.at("is_adapter");
  return {
      std::move(entries), stored,
      WeightsWriter(folder, stored, type, is_adapter ? INT64_MAX : shard_bytes,
                    is_adapter ? adapter_weights_stem : "model", raw_tensors(model, form, model.base_note(seed).seed)),
      model.description.bridged};
}

ModelWriter ModelWriter::whole(const Path& folder, const OpenModel& model, DType type, int64_t shard_bytes,
                               uint64_t seed) {
  if (model.description.bridged) return bridged(folder, model, type, shard_bytes, seed);
  return renaming(folder, tensors_of(model.merged_model().parameters), model, type, shard_bytes, /*is_adapter=*/false);
}

ModelWriter ModelWriter::adapter(const Path& folder, const OpenModel& model, DType type) {
  std::vector<Parameter> tensors = tensors_of(model.tuned.parameters);
  std::erase_if(tensors, [](const Parameter& tensor) { return tensor.frozen; });
  return renaming(folder, tensors, model, type, /*shard_bytes=*/INT64_MAX,
                  /*is_adapter=*/true);  // PEFT reads no shards
}

void ModelWriter::write(const Parameter& parameter, int64_t first, std::span<const float> values) {
  for_parts(parameter, first, std::ssize(values), [&](const PartRun& run) {
    write(entries_[own_numbers_.at(parameter.tensor_name(run.part))], run.first, values.subspan(run.offset, run.count));
  });
}

void ModelWriter::write(Entry& entry, int64_t first, std::span<const float> values) {
  entry.has_begun = true;
  for (const std::string& name : entry.stored_names) writer_.write(stored_numbers_.at(name), first, values);
  if (!entry.conversion) return;
  Conversion& conversion = *entry.conversion;
  std::vector<float>& held = conversion.held[entry.tensor.name];
  held.resize(entry.tensor.elements());
  std::ranges::copy(values, held.begin() + first);
  conversion.missing_elements -= std::ssize(values);
  if (conversion.missing_elements > 0) return;
  module_->convert_for_files(conversion.held, [&](const std::string& name, std::span<const float> converted) {
    writer_.write(stored_numbers_.at(name), 0, converted);
  });
  conversion.held.clear();
}

void ModelWriter::finish_with(const TensorSources& rest) {
  for (Entry& entry : entries_) {
    if (entry.has_begun) continue;
    read_in_runs(by_parameter({entry.tensor}, rest), 0, entry.tensor.elements(),
                 [&](int /*parameter*/, int64_t first, std::span<const float> values) { write(entry, first, values); });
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
