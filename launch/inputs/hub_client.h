// The hub's own Python client, for data sets and uploads.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/files/splits.h"
#include "models/hf/hub.h"
#include "runtime/io/json.h"
#include "runtime/io/python.h"

namespace shardwise {

// ORGANISATION/NAME, where nothing suggests a mistyped path.
bool is_hub_dataset(const std::string& entry);

class HubClient {
 public:
  // Calls a function of hub_client.py. It throws InputError with the client's reason.
  Json call(const char* function, Json arguments);

  // Downloads the files of one split, unless it must stay `offline`. The name keeps its commit in `hub`.
  std::vector<Path> fetch_dataset(const std::string& name, const SplitChoice& choice, Hub& hub, bool offline);

 private:
  std::optional<PythonChild> child_;  // It starts with the first call.
};

}  // namespace shardwise
