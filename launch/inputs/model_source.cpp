#include "launch/inputs/model_source.h"

#include "models/hf/folder.h"

namespace shardwise {
namespace {

BaseNote read_base_note(const Path& path) {
  JsonReader file(read_json_object(path), path.string() + ": ");
  return {
      .name = file.get("name", rules::any_text()),
      .folder = file.get("folder", rules::any_text()),
      .hash = file.get("hash", rules::any_text()),
      .seed = file.get("seed", rules::whole(0, INT64_MAX)),
      .freeze = file.get("freeze", rules::list_of(rules::any_text(), 0, SIZE_MAX, "it must be a list of patterns.")),
      .nf4 = file.get("quantization", rules::choice({"none", "nf4"})) == "nf4"};
}

Path fetch_named(const Config& config, const std::string& key, const std::string& name, Needs needs) {
  const std::optional<Path> folder = fetch_model_folder(name, needs);
  if (!folder) config.reject(key, missing_model_advice(name));
  return *folder;
}

void set_base(ModelSource& source, const Path& folder, const std::string& name) {
  source.base = folder;
  source.base_name = folder == name ? weakly_canonical(absolute(folder)).string() : name;
  if (!source.config) source.config = folder / "config.json";
}

void set_trained(ModelSource& source, const Path& folder) {
  source.trained = folder;
  if (is_checkpoint(folder)) source.checkpoint.emplace(folder);
  if (exists(folder / adapter_config_name)) source.adapter = read_adapter_config(folder);
  if (exists(folder / base_note_name)) source.note = read_base_note(folder / base_note_name);
}

// The very folder that was trained on comes first, since a hub name may by now stand for a later revision.
void follow_to_base(ModelSource& source, const Path& trained, Needs needs) {
  const BaseNote note = source.note.value_or(BaseNote{});
  const std::string name = source.adapter && !source.adapter->base.empty() ? source.adapter->base : note.name;
  if (name.empty() && (source.note || source.checkpoint)) return;  // it is fresh, or there is none
  const bool is_in_place = name == note.name && !name.empty() && exists(Path(note.folder) / "config.json");
  const std::optional<Path> folder = is_in_place ? Path(note.folder) : fetch_model_folder(name, needs);
  if (!folder) {
    refuse("{}: its base model is {}, but {}\nIf the base is elsewhere, name it with model.base, or with --base.",
           trained.string(), shown(name), missing_model_advice(name));
  }
  set_base(source, *folder, name);
}

}  // namespace

void BaseNote::write(const Path& beside) const {
  write_json(beside / base_note_name, {{"name", name},
                                       {"folder", folder},
                                       {"hash", hash},
                                       {"seed", seed},
                                       {"freeze", freeze},
                                       {"quantization", nf4 ? "nf4" : "none"}});
}

bool is_checkpoint(const Path& folder) { return exists(folder / "manifest.json") && !has_model_weights(folder); }

bool is_peft_folder(const Path& folder) {
  return exists(folder / adapter_config_name) && !has_model_weights(folder) && !is_checkpoint(folder);
}

ModelSource locate_model(Config& config, Needs needs) {
  ModelSource source;
  const std::optional<std::string> from = config.find<std::string>("model.from");
  std::optional<Path> named = from ? std::optional(fetch_named(config, "model.from", *from, needs)) : std::nullopt;
  if (named && (is_checkpoint(*named) || is_peft_folder(*named))) {
    set_trained(source, *named);
  } else if (named) {
    set_base(source, *named, from.value_or(""));
  }

  // A config that went on from one adapter also serves to evaluate the next, so model.from wins.
  const bool wants_lora = config.peek<bool>("lora.enabled").value_or(true);
  if (!source.trained && wants_lora && config.peek<std::string>("lora.from")) {
    set_trained(source, fetch_named(config, "lora.from", config.find<std::string>("lora.from").value_or(""), needs));
    if (!source.adapter) config.reject("lora.from", fmt::format("that folder has no {}.", adapter_config_name));
  }
  source.base_is_stated = source.base.has_value();
  if (!source.trained || source.base) return source;

  const Path own_config = *source.trained / (source.checkpoint ? "config.json" : base_config_name);
  if (exists(own_config)) source.config = own_config;
  if (!source.adapter && !source.note) return source;
  if (const auto base = config.find<std::string>("model.base")) {
    set_base(source, fetch_named(config, "model.base", *base, needs), *base);
    source.base_is_stated = true;
  } else {
    follow_to_base(source, *source.trained, needs);
  }
  return source;
}

}  // namespace shardwise
