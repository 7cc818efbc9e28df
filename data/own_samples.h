// A program's own samples, as a set that a run can describe, check and recognise again.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "data/dataset.h"
#include "runtime/model.h"

namespace shardwise {

// Without `most_tokens`, it asks every sample for its shape. `samples` must outlive the result.
std::unique_ptr<Dataset> as_dataset(const Samples& samples, const std::vector<Input>& inputs,
                                    std::optional<int64_t> most_tokens);

}  // namespace shardwise
