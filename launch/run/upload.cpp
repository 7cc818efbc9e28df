#include "launch/run/upload.h"

#include "launch/inputs/hub_client.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

Json upload_request(const UploadSettings& keys, const std::string& repository) {
  return {{"name", repository}, {"branch", keys.branch.value_or("main")}, {"token", keys.token.value_or("")}};
}

// It names only what is on the hub, and no local path. JSON is valid YAML.
std::string model_card(const RunSpec& spec, const Json& summary) {
  std::string card =
      fmt::format("---\nlibrary_name: {}\ntags: [shardwise]\n", spec.model.tuning.adapter ? "peft" : "transformers");
  if (const std::string& base = spec.model.source.base_name; spec.revisions.contains(base))
    card += fmt::format("base_model: {}\n", json_text(base));
  std::vector<std::string> sets;
  for (const auto& [name, commit] : spec.revisions) {
    if (name.starts_with("datasets/")) sets.push_back(name.substr(name.find('/') + 1));
  }
  if (!sets.empty()) card += fmt::format("datasets: {}\n", json_text(sets));
  const Json& config = spec.resolved.values;
  card += fmt::format("---\n\nThis {} was trained with shardwise {}.\n\n| setting or result | value |\n|---|---|\n",
                      spec.model.tuning.adapter ? "LoRA adapter" : "model", SHARDWISE_VERSION);
  card += fmt::format("| optimizer | {} |\n| learning rate | {:g} |\n| batch size | {} |\n", spec.optimizer->name(),
                      *spec.settings.optimizer.lr, json_text(config.at("train_batch_size")));
  const Json last = summary.value("final", Json::object());
  for (const char* name : {"step", "loss", "eval_loss", "eval_accuracy"}) {
    if (last.value(name, Json()).is_number())
      card += fmt::format("| last {} | {:.6g} |\n", name, last[name].get<double>());
  }
  return card;
}

}  // namespace

std::string prepare_upload(const Settings& settings) {
  const UploadSettings& keys = settings.upload;
  Json request =
      upload_request(keys, keys.repository.value_or(weakly_canonical(absolute(Path(*settings.output_dir))).filename()));
  request["private"] = keys.is_private.value_or(true);
  try {
    return HubClient().call("create", request).at("name");
  } catch (const InputError& error) {
    keys.enabled.reject(
        fmt::format("{}\nLog in with `hf auth login`, or train with --push_to_hub false.", error.what()));
  }
}

std::string upload_model(const RunSpec& spec, const std::string& repository, const Path& final_folder,
                         const Json& summary) {
  Json request = upload_request(spec.settings.upload, repository);
  request.update({{"folder", final_folder.string()}, {"card", model_card(spec, summary)}});
  try {
    return HubClient().call("upload", request).at("url");
  } catch (const InputError& error) {
    throw std::runtime_error(
        fmt::format("the upload failed: {}\nThe model is safe in {}. The same command tries the upload again.",
                    error.what(), final_folder.string()));
  }
}

}  // namespace shardwise
