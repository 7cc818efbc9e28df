// How a model's weights are loaded, saved and initialised.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "runtime/model.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {

// Weights move in and out as runs of one parameter's elements, so that no rank needs a whole tensor.
using WeightSource = std::function<void(int parameter, int64_t first, std::span<float> values)>;
using WeightSink = std::function<void(int parameter, int64_t first, std::span<const float> values)>;
// For weights that are stored in NF4 already. `first` is the element that the first block starts with.
using Nf4Source = std::function<void(int parameter, int64_t first, std::span<Nf4Block> blocks)>;

void read_in_runs(const WeightSource& source, int parameter, int64_t elements, const WeightSink& sink);

// Splits fused parameters into the tensors that files hold, one for each part.
std::vector<Parameter> tensors_of(const std::vector<Parameter>& parameters);

struct PartRun {
  size_t part = 0;
  int64_t first = 0;   // in the part
  int64_t offset = 0;  // in the whole run
  int64_t count = 0;
};

// Calls back for each part that a run of a parameter's elements touches.
void for_parts(const Parameter& parameter, int64_t first, int64_t count,
               const std::function<void(const PartRun&)>& visit);

// Weights by the names of the tensors that files hold. In this form, weights from several files can be combined,
// however the model fuses its tensors.
using TensorSource = std::function<void(int64_t first, std::span<float> values)>;
using TensorSources = std::map<std::string, TensorSource>;

TensorSources by_tensor(const std::vector<Parameter>& parameters, const WeightSource& source);
WeightSource by_parameter(const std::vector<Parameter>& parameters, const TensorSources& tensors);
// The transpose of a source of [rows, columns].
TensorSource transposed(TensorSource source, int64_t rows, int64_t columns);

// The initial weights of a fresh model. Each element depends on the seed, its parameter and its index alone.
// With several `threads`, the source must be called from one thread at a time.
WeightSource fresh_weights(const Model& model, uint64_t seed, int threads = 1);

}  // namespace shardwise
