// model.backend: whether a built-in family runs a model, or PyTorch.
#pragma once

#include <functional>

#include "launch/inputs/model_source.h"
#include "launch/inputs/run_request.h"
#include "models/objectives/tasks.h"

namespace shardwise {

using DescribeModel = std::function<ModelDescription(const ModelOverrides&)>;

// Chooses the back end, and refuses a model that needs PyTorch where there is no `bridge`.
DescribeModel choose_backend(const Settings& settings, const ModelSource& source, const Bridge* bridge, const Hub& hub,
                             const TaskOptions& task);

}  // namespace shardwise
