// push_to_hub: uploads final/ with a short model card.
#pragma once

#include <string>

#include "launch/spec/run_spec.h"

namespace shardwise {

// Makes the repository, so that a run without access is refused before it trains. Returns its full name.
std::string prepare_upload(const Settings& settings);

// `summary` is the run's summary.json. Returns the model's address.
std::string upload_model(const RunSpec& spec, const std::string& repository, const Path& final_folder,
                         const Json& summary);

}  // namespace shardwise
