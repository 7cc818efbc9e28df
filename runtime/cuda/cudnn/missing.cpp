// Takes the place of library.cpp in a build that has not found cuDNN's headers.
#include "runtime/cuda/cudnn/library.h"

namespace shardwise::cuda {

std::string cudnn_version() {
  refuse_cudnn("this copy of shardwise was built without cuDNN's headers. docs/gpus.md says where to get them.");
}

std::unique_ptr<Cudnn> open_cudnn(const CudnnTarget& /*target*/) {
  cudnn_version();
  return nullptr;
}

}  // namespace shardwise::cuda
