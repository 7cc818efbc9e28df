// A model's weights on their way in and out.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "runtime/model.h"

namespace shardwise {

// Weights move in and out as runs of one parameter's elements, so that no rank needs a whole tensor.
using WeightSource = std::function<void(int parameter, int64_t first, std::span<float> values)>;
using WeightSink = std::function<void(int parameter, int64_t first, std::span<const float> values)>;

void read_in_runs(const WeightSource& source, int parameter, int64_t elements, const WeightSink& sink);

// Each element depends on the seed, its parameter and its index alone.
WeightSource fresh_weights(const Model& model, uint64_t seed);

}  // namespace shardwise
