// Checks a GPU's libraries at the shapes of one run. They choose their kernels by shape, so a small case that passes
// says little about a large one.
#pragma once

#include "runtime/check/kernel_check.h"
#include "runtime/model.h"

namespace shardwise {

// Multiplies `tokens` rows by each shape of matrix in the model, forward and backward, and compares two corners of
// each result with the plain kernel's. A product that would take more than `most_bytes` is left out.
std::vector<Finding> check_model_products(Device& device, int64_t workspace_bytes, const Model& model, DType type,
                                          int64_t tokens, const KernelChoices& choices, int64_t most_bytes);

// Runs each kind of attention that the model has through cuDNN and through our kernels, forward and backward: on a
// micro-batch of the longest rows, and on one of unequal rows. The micro-batch shrinks until it takes at most
// `most_bytes`.
std::vector<Finding> check_cudnn_attention(Device& device, int64_t workspace_bytes, const Model& model,
                                           const KernelNeeds& needs, int64_t most_bytes);

}  // namespace shardwise
