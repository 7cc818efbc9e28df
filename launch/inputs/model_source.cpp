#include "launch/inputs/model_source.h"

#include "models/hf/folder.h"

namespace shardwise {
namespace {

Path fetch_named(const Setting<std::string>& name, Needs needs, Hub& hub, const std::string& branch = "") {
  const std::optional<Path> folder = hub.fetch(*name, needs, branch);
  if (!folder) name.reject(missing_model_advice(*name));
  return *folder;
}

void set_base(ModelSource& source, const Path& folder, const std::string& name) {
  source.base = folder;
  source.base_name = name;
  if (!source.config) source.config = folder / "config.json";
}

void set_trained(ModelSource& source, const Path& folder) {
  source.trained = folder;
  if (is_checkpoint(folder)) source.checkpoint.emplace(folder);
  if (exists(folder / adapter_config_name)) source.adapter = read_adapter_config(folder);
  if (source.adapter && !source.checkpoint) note_saved_tables(folder, *source.adapter);
  if (exists(folder / base_note_name)) source.note = read_base_note(folder / base_note_name);
}

// The very folder that was trained on, if it is still there.
std::optional<Path> noted_folder(const BaseNote& note, const Path& trained) {
  const Path pointer = weakly_canonical(absolute(trained / "..")) / base_pointer_name;
  std::error_code ignored;
  for (const Path& folder : {Path(note.folder), Path(exists(pointer, ignored) ? read_file(pointer, 1 << 16) : "")}) {
    if (!folder.empty() && exists(folder / "config.json", ignored)) return folder;
  }
  return std::nullopt;
}

void follow_to_base(ModelSource& source, const Path& trained, Needs needs, Hub& hub) {
  const BaseNote note = source.note.value_or(BaseNote{});
  const std::string name = source.adapter && !source.adapter->base.empty() ? source.adapter->base : note.name;
  if (name.empty() && (source.note || source.checkpoint)) return;  // it is fresh, or there is none
  const bool is_noted = name == note.name && !name.empty();
  if (is_noted && !note.revision.empty()) hub.keep(name, note.revision);
  std::optional<Path> folder = is_noted ? noted_folder(note, trained) : std::nullopt;
  if (!folder) folder = hub.fetch(name, needs);
  if (!folder) {
    refuse("{}: its base model is {}, but {}\nIf the base is elsewhere, name it with model.base, or with --base.",
           trained.string(), shown(name), missing_model_advice(name));
  }
  set_base(source, *folder, name);
}

}  // namespace

BaseNote read_base_note(const Path& path) {
  JsonReader file(read_json_object(path), path.string() + ": ");
  return {
      .name = file.get("name", rules::any_text()),
      .folder = file.get("folder", rules::any_text()),
      .hash = file.get("hash", rules::any_text()),
      .seed = file.get("seed", rules::whole(0, INT64_MAX)),
      .freeze = file.get("freeze", rules::list_of(rules::any_text(), 0, SIZE_MAX, "it must be a list of patterns.")),
      .nf4 = file.get("quantization", rules::choice({"none", "nf4"})) == "nf4",
      .revision = file.get("revision", rules::any_text(), ""),
      .is_bridged = file.get("backend", rules::choice({"native", "pytorch"}), "native") == "pytorch"};
}

void BaseNote::write(const Path& beside) const {
  write_json(beside / base_note_name, {{"name", name},
                                       {"folder", folder},
                                       {"revision", revision},
                                       {"backend", is_bridged ? "pytorch" : "native"},
                                       {"hash", hash},
                                       {"seed", seed},
                                       {"freeze", freeze},
                                       {"quantization", nf4 ? "nf4" : "none"}});
}

bool is_checkpoint(const Path& folder) { return exists(folder / "manifest.json") && !has_model_weights(folder); }

bool is_peft_folder(const Path& folder) {
  return exists(folder / adapter_config_name) && !has_model_weights(folder) && !is_checkpoint(folder);
}

ModelSource locate_model(const Settings& settings, Needs needs, Mode mode, Hub& hub) {
  const Setting<std::string>& from = settings.model.from;
  const Setting<std::string>& adapter = settings.tuning.from;
  ModelSource source;
  if (from.has_value()) {
    const Path named = fetch_named(from, needs, hub, settings.model.revision.value_or(""));
    is_checkpoint(named) || is_peft_folder(named) ? set_trained(source, named) : set_base(source, named, *from);
  }

  // A config that went on from one adapter also serves to evaluate the next, so model.from wins.
  source.uses_lora_from = !source.trained && settings.tuning.lora.value_or(true) && adapter.has_value();
  if (source.uses_lora_from) {
    set_trained(source, fetch_named(adapter, needs, hub));
    if (!source.adapter) adapter.reject(fmt::format("that folder has no {}.", adapter_config_name));
  }
  if (source.base && !source.trained && exists(*source.base / adapter_config_name)) {
    if (mode == Mode::train) {
      from.reject(
          "that folder holds an adapter beside the model, and transformers would apply it.\nTo go on training the "
          "adapter, name the folder in lora.from too. To train the model without it, move adapter_config.json away.");
    }
    set_trained(source, *source.base);
  }
  if (!source.trained || source.base) return source;

  const Path own_config = *source.trained / (source.checkpoint ? "config.json" : base_config_name);
  if (exists(own_config)) source.config = own_config;
  if (!source.adapter && !source.note) return source;
  source.uses_stated_base = settings.model.base.has_value();
  if (source.uses_stated_base) {
    set_base(source, fetch_named(settings.model.base, needs, hub), *settings.model.base);
  } else {
    follow_to_base(source, *source.trained, needs, hub);
  }
  return source;
}

}  // namespace shardwise
