// The three policies for when gradients are reduced: once a step, once a wave, or for each micro-batch in a fixed
// order.
#pragma once

#include <memory>

#include "sharding/schedule/gradients.h"

namespace shardwise {

// Picks the policy that the job's strategy calls for.
std::unique_ptr<Gradients> make_gradients(PlanBuilder& builder, const Squares& squares);

}  // namespace shardwise
