#include "launch/inputs/hub_client.h"

#include "runtime/error.h"

namespace shardwise {

bool is_hub_dataset(const std::string& entry) {
  const std::string ending = lowercase_extension(entry);
  std::error_code ignored;
  return is_hub_name(entry) && entry.find('/') != std::string::npos && !exists(*Path(entry).begin(), ignored) &&
         !is_named_as_records(entry) && ending != ".txt" && ending != ".bin" && ending != ".idx" && ending != ".gz" &&
         ending != ".zst";
}

Json HubClient::call(const char* function, Json arguments) {
  constexpr const char* script =
#include "hub_client_script.inc"
      ;
  if (!child_)
    child_.emplace(script, PythonChild::Library{"huggingface_hub", "`pip install huggingface_hub`",
                                                "data sets on the hub and uploads"});
  arguments["call"] = function;
  const Json answer = parse_own_json_or_null(child_->ask(json_text(arguments)).value_or(""));
  if (!answer.is_object()) refuse("the hub's client has ended without an answer.");
  if (answer.contains("error")) refuse("the hub's client says: {}", answer["error"].get<std::string>());
  return answer;
}

std::vector<Path> HubClient::fetch_dataset(const std::string& name, const SplitChoice& choice, Hub& hub, bool offline) {
  const std::string key = "datasets/" + name;
  const bool is_kept = hub.revisions().contains(key);
  Json listing;
  try {
    listing = call("list", {{"name", name},
                            {"revision", is_kept ? hub.revisions().at(key) : "main"},
                            {"latest", hub.asks_for_latest() && !is_kept},
                            {"offline", offline}});
  } catch (const InputError& error) {
    refuse("no file matches {}, and it could not be found on the hub: {}", name, error.what());
  }
  hub.keep(key, listing["commit"]);
  const auto download = [&](const std::vector<std::string>& files) {
    Json sizes = Json::object();
    for (const std::string& file : files) sizes[file] = listing["sizes"][file];
    const std::vector<std::string> paths =
        call("download", {{"name", name}, {"commit", listing["commit"]}, {"sizes", sizes}, {"offline", offline}})
            .at("paths");
    return std::vector<Path>(paths.begin(), paths.end());
  };
  std::vector<std::string> files;
  for (const auto& item : listing["sizes"].items()) files.push_back(item.key());
  const std::string card = listing["sizes"].contains("README.md") ? read_text(download({"README.md"}).at(0)) : "";
  return download(files_of_split(name, files, card, choice));
}

}  // namespace shardwise
