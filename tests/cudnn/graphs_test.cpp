// Our graphs in the real cuDNN, without a GPU. It validates them, picks an engine, and compiles the kernels.
#include <set>

#include "runtime/cuda/cudnn/library.h"
#include "runtime/io/json.h"
#include "support/catch.h"

namespace shardwise::cuda {
namespace {

// An H100, but for its capability.
std::unique_ptr<Cudnn> cudnn_for(int capability) {
  const Json properties = {{"deviceVer", 10 * capability},
                           {"deviceName", "NVIDIA H100"},
                           {"driverVer", CUDART_VERSION},
                           {"cudaDeviceId", 0},
                           {"pciDeviceId", 0},
                           {"isTccDriver", 0},
                           {"supportCoopLaunch", 1},
                           {"multiProcessorCount", 132},
                           {"warpSize", 32},
                           {"regsPerBlock", 65536},
                           {"maxRegistersPerSM", 65536},
                           {"maxCtasPerSM", 32},
                           {"maxThreadsPerBlock", 1024},
                           {"maxThreadsPerSM", 2048},
                           {"maxBlockSize", {1024, 1024, 64}},
                           {"maxGridSize", {INT32_MAX, 65535, 65535}},
                           {"maxSharedMemoryPerBlock", 48 << 10},
                           {"maxSharedMemoryPerBlockOptin", 227 << 10},
                           {"reservedSharedMemoryPerBlock", 1024},
                           {"totalGlobalMem", int64_t{80} << 30},
                           {"l2CacheSize", 50 << 20},
                           {"smClockRateKHz", 1'980'000},
                           {"memClockRateKHz", 2'619'000}};
  return open_cudnn({.capability = capability, .properties = json_text(properties)});
}

struct Workload {
  const char* name;
  CudnnShape shape;
  std::vector<int32_t> lengths;
};

Workload workload(const char* name, CudnnShape shape, std::vector<int32_t> lengths) {
  shape.out_stride = shape.heads() * shape.head_size;
  shape.qkv_stride = shape.out_stride + 2 * shape.key_heads * shape.head_size;
  return {name, shape, std::move(lengths)};
}

// The shapes of the calls that a run would make.
std::set<CudnnShape> shapes_of(const Workload& work, bool backward) {
  std::vector<int32_t> offsets{0};
  for (const int32_t length : work.lengths) offsets.push_back(offsets.back() + length);
  CudnnShape whole = work.shape;
  whole.backward = backward;
  const int64_t bytes = cudnn_workspace_bytes(
      {std::ranges::max(work.lengths), whole.head_size, whole.heads(), offsets.back(), whole.type, whole.group});
  std::set<CudnnShape> shapes;
  for (const CudnnCall& call : divide_into_calls(whole, offsets, bytes)) shapes.insert(call.shape);
  return shapes;
}

}  // namespace

TEST_CASE("cuDNN builds our graphs for sm_90, within the workspace that is planned") {
  const std::unique_ptr<Cudnn> cudnn = cudnn_for(90);
  std::vector<int32_t> chats(200);
  for (size_t row = 0; row < chats.size(); ++row) chats[row] = static_cast<int32_t>(32 + row);
  for (const Workload& work :
       {workload("GPT-2", {.key_heads = 12, .head_size = 64}, std::vector(64, 1024)),
        workload("Llama 8B", {.key_heads = 8, .group = 4, .head_size = 128}, {8192}),
        workload("Qwen2.5 1.5B", {.key_heads = 2, .group = 6, .head_size = 128}, std::vector(8, 1024)),
        workload("SmolLM2 on chats", {.key_heads = 3, .group = 3, .head_size = 64, .type = DType::fp16}, chats),
        workload("Gemma 3", {.key_heads = 1, .group = 4, .head_size = 256, .window = 512}, {3000, 1, 700}),
        workload("Phi-3", {.key_heads = 32, .head_size = 96, .window = 2047}, {300, 20}),
        workload("BERT", {.key_heads = 16, .head_size = 64, .causal = false}, {384, 100, 200})}) {
    for (const bool backward : {false, true}) {
      for (const CudnnShape& shape : shapes_of(work, backward)) {
        CAPTURE(work.name, backward, shape.rows, shape.length, shape.key_heads);
        const int64_t bytes = cudnn->build(shape)->workspace_bytes();
        CHECK(bytes <= shape.library_bytes());
        if (backward) CHECK(bytes > shape.library_bytes() / 3);
      }
    }
  }
}

TEST_CASE("where cuDNN refuses, the error names the pass, the GPU and the way out") {
  const CudnnShape shape =
      *shapes_of(workload("", {.key_heads = 2, .group = 2, .head_size = 64}, {100, 50}), true).begin();
  CudnnShape forward = shape;
  forward.backward = false;
  CHECK(cudnn_for(80)->build(forward)->workspace_bytes() <= forward.library_bytes());
  check_mentions(refusal_of([&] { cudnn_for(80)->build(shape); }),
                 {"attention_kernel is \"cudnn\"", "no deterministic backward pass on sm_80", "\"own\""});
  check_mentions(refusal_of([&] { cudnn_for(75)->build(forward); }), {"no forward pass on sm_75", "It says: "});
}

TEST_CASE("a cuDNN that does not load is explained", "[.missing]") {
  check_mentions(refusal_of([] { cudnn_for(90); }), {"cuDNN 9 does not load", "libcudnn.so.9", "LD_LIBRARY_PATH"});
}

}  // namespace shardwise::cuda
