// The keys and values that one attention layer has seen while text is generated, on the CPU.
#pragma once

#include <vector>

#include "runtime/layer_kernels.h"

namespace shardwise {

class KeyValueCache {
 public:
  // As LayerKernels::attend, for tokens that continue those of the earlier calls.
  void attend(LayerKernels& kernels, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv,
              const Attention& attention);

 private:
  std::vector<float> entries_;  // [tokens, k | v]
};

}  // namespace shardwise
