// Rotary positions. A thread finds the angles of one pack of a token, and turns a few heads by them.
#include <numbers>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

constexpr int heads_per_thread = 4;

struct Angles {
  Matrix<int32_t> positions;
  int64_t rows, columns;  // tokens, and the pairs in a head
  int64_t head_size;
  float direction, scale;
  float frequencies[Rope::most_frequencies];
};

template <class Element>
__global__ void rope_kernel(Matrix<Element> out, Matrix<Element> in, const __grid_constant__ Angles angles) {
  const Place place(angles);
  if (!place.inside) return;
  const auto position = static_cast<float>(angles.positions(place.row));
  Pack cosines;
  Pack sines;
  each([&](int i) {
    // sincosf would reduce a large angle through a table in local memory.
    const double turns = position * angles.frequencies[place.column + i] * (std::numbers::inv_pi / 2);
    sincospif(static_cast<float>(2 * (turns - rint(turns))) * angles.direction, &sines[i], &cosines[i]);
    sines[i] *= angles.scale;
    cosines[i] *= angles.scale;
  });

  const int64_t half = angles.columns;
  const int64_t end = std::min(in.columns, (blockIdx.y + 1) * heads_per_thread * angles.head_size);
  for (int64_t head = blockIdx.y * heads_per_thread * angles.head_size; head < end; head += angles.head_size) {
    // A pack must end with its half of the head.
    const auto part = [&](Matrix<Element> matrix, int which) {
      matrix.data += head + which * half;
      matrix.columns = half;
      return matrix;
    };
    Pack a = part(in, 0).load(place);
    Pack b = part(in, 1).load(place);
    each([&](int i) {
      const float first = a[i];
      a[i] = fmaf(-b[i], sines[i], first * cosines[i]);
      b[i] = fmaf(first, sines[i], b[i] * cosines[i]);
    });
    part(out, 0).store(place, a);
    part(out, 1).store(place, b);
  }
}

}  // namespace

void rotate(const Queue& queue, const Tensor& out, const Tensor& in, const Rope& rope, bool backward) {
  const int64_t half = std::ssize(rope.frequencies);
  if (half > Rope::most_frequencies) throw std::length_error("a head is too large for rotary positions");
  Angles angles{rope.positions, in.rows, half, rope.head_stride(), backward ? -1.0F : 1.0F, rope.scale, {}};
  std::copy(rope.frequencies.begin(), rope.frequencies.end(), angles.frequencies);
  Grid grid = pack_grid(in.column_range(0, half));
  grid.blocks.y = block_count(divide_up(in.columns, heads_per_thread * angles.head_size));
  with_type(in.type,
            [&]<class Element>(Element) { launch(queue, "rope", rope_kernel<Element>, grid, out, in, angles); });
}

}  // namespace shardwise::cuda
