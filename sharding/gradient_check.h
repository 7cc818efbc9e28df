// Checks a model's backward passes against finite differences of its loss.
#pragma once

#include <string>
#include <vector>

#include "runtime/model.h"
#include "runtime/samples.h"

namespace shardwise {

// Returns a line for each parameter whose gradient is wrong, or changes with the recompute level; none if all is well.
// A wrong input_gradient shows in the parameters of the units before it, so fix the last line first.
// It runs on the CPU in fp32, with dropout, on the first two samples, and takes about ten steps for each
// parameter. Give it a small copy of the model.
std::vector<std::string> check_gradients(const Model& given, const Samples& samples);

}  // namespace shardwise
