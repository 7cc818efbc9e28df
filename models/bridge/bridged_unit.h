// One stretch of a PyTorch module's forward and backward pass, as a unit. PyTorch allocates the activations, and the
// unit declares them to the plan.
#pragma once

#include <memory>
#include <vector>

#include "models/bridge/bridge.h"
#include "runtime/tuning.h"

namespace shardwise {

// What all units of one module share.
struct BridgedChain;
std::shared_ptr<BridgedChain> make_chain(std::shared_ptr<const BridgedModule> module, const Json& outline);

// The unit number `index` of the outline. Its parameters are already in `model`.
std::shared_ptr<const Unit> make_bridged_unit(const std::shared_ptr<BridgedChain>& chain, const Model& model, int index,
                                              Unit::Traits traits);

}  // namespace shardwise
