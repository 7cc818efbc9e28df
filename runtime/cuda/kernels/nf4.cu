// Dequantises NF4. A thread turns one word of codes into one pack.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/nf4.h"

namespace shardwise::cuda {
namespace {

constexpr int level_count = nf4_levels.size();
constexpr int words_in_block = sizeof(Nf4Block) / sizeof(uint32_t);  // the scale, and then the codes

struct Levels {
  float values[level_count];
};

template <class Element>
__global__ void dequantize_kernel(Matrix<Element> out, const uint32_t* blocks, const __grid_constant__ Levels given) {
  // A warp's lanes ask for different levels. Shared memory serves them at once, and an argument's would in turn.
  auto& levels = shared_memory<Levels>().values;
  if (threadIdx.x < level_count) levels[threadIdx.x] = given.values[threadIdx.x];
  __syncthreads();
  const int64_t column = (static_cast<int64_t>(blockIdx.x) * block_size + threadIdx.x) * pack_size;
  if (column >= out.columns) return;
  const uint32_t* block = blocks + column / Nf4Block::elements * words_in_block;
  const float scale = __uint_as_float(block[0]);
  const uint32_t codes = block[1 + column % Nf4Block::elements / pack_size];
  Pack pack;
  each([&](int i) { pack[i] = levels[codes >> (4 * (i ^ 1)) & 15] * scale; });
  out.store(0, column, pack);
}

}  // namespace

void dequantize(const Queue& queue, const Tensor& out, const Tensor& blocks) {
  if (blocks.bytes() != nf4_bytes(out.elements())) throw std::logic_error("NF4 blocks do not match their values");
  Levels levels{};
  std::ranges::copy(nf4_levels, levels.values);
  const Grid grid{block_count(divide_up(out.elements(), int64_t{block_size} * pack_size)), block_size, sizeof(Levels)};
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, "dequantize", dequantize_kernel<Element>, grid, out.reshaped(1, out.elements()),
           blocks.row<const uint32_t>(), levels);
  });
}

}  // namespace shardwise::cuda
