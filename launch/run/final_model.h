// Writes the trained model, as a Hugging Face folder or with LoRA as a PEFT folder.
#pragma once

#include <string>

#include "launch/spec/run_spec.h"
#include "sharding/engine.h"

namespace shardwise {

// Every rank calls it. Rank 0 passes the folder, and the others only send their shards. It fails on every rank if no
// weight has changed. Rank 0 gets a sentence on the weights' type, or nothing.
std::string save_model(const RunSpec& spec, Engine& engine, const Path* folder, Communicator& communicator);

// Writes the files that such a folder and a checkpoint have beside the weights. It is for rank 0 alone.
void describe_model_in(const RunSpec& spec, const Path& folder);

}  // namespace shardwise
