// SGD and Lion, which keep one momentum for each weight.
#pragma once

#include <memory>

#include "sharding/optimizer/parameter_groups.h"

namespace shardwise {

// As torch.optim.SGD, which adds the weight decay to the gradient. Without momentum it has no state.
std::shared_ptr<const Optimizer> make_sgd(double momentum, bool nesterov, ParameterGroups groups);

std::shared_ptr<const Optimizer> make_lion(double beta1, double beta2, ParameterGroups groups);

}  // namespace shardwise
