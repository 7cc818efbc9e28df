// A sample as people can check it: as text, with its targets marked.
#pragma once

#include <string>

#include "data/tokenizer/tokenizer.h"
#include "runtime/model.h"
#include "runtime/samples.h"

namespace shardwise {

// The first sample that has a target, in one line. Without a tokenizer, it shows the ids.
std::string show_sample(const Samples& samples, const Model& model, const Tokenizer* tokenizer);

}  // namespace shardwise
