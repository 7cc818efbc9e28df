// The weights of a tuned model: those that it starts from, and those of the plain model that computes the same.
#pragma once

#include <cstdint>

#include "runtime/tuning.h"
#include "runtime/weights.h"

namespace shardwise {

// Returns the tensors of `base`, with those of `trained` in their place or beside them. A head that is untied starts as
// the base's embedding. Adapters start as in PEFT: B is zero, and A is uniform, keyed by the seed and its name alone.
TensorSources with_adapters(const Model& plain, const Tuning& tuning, TensorSources base, TensorSources trained,
                            uint64_t seed);

// Lays such tensors out as the parameters of `model`, which is tuned(plain, tuning).
WeightSource tuned_weights(const Model& plain, const Model& model, TensorSources tensors);

// Turns such tensors into those of a model without adapters or NF4 that computes the same: a quantised weight is
// rounded to NF4, unless it is `already_rounded`, and an adapted one gets scale x B A added. Read each tensor from its
// first element to its last.
TensorSources merged_weights(const Model& plain, const Tuning& tuning, TensorSources tensors, bool already_rounded);

}  // namespace shardwise
