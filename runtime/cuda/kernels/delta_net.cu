// Gated DeltaNet: its short convolution, and the delta rule with one block for each row and value head. The rule's
// matrices are fp32 and lie in scratch memory, so it uses no tensor cores.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/delta_rule.h"

namespace shardwise::cuda {
namespace {

template <class Element>
__global__ void convolve_kernel(Matrix<Element> out, Matrix<Element> in, Matrix<Element> taps,
                                Matrix<int32_t> positions, bool backward) {
  const Place place(in);
  if (!place.inside) return;
  Pack sum{};
  for (int64_t lag = 0; lag < taps.rows; ++lag) {
    const int64_t later = backward ? place.row + lag : place.row;
    if (later >= in.rows || positions(later) < lag) break;
    const Pack x = in.load(backward ? later : later - lag, place.column);
    const Pack tap = taps.load(taps.rows - 1 - lag, place.column);
    each([&](int i) { sum[i] = fmaf(x[i], tap[i], sum[i]); });
  }
  out.store(place, sum);
}

// A thread sums one pack of one tap over a `run` of tokens, into that run's row of `partials`.
template <class Element>
__global__ void tap_gradient_kernel(Matrix<float> partials, Matrix<Element> out_gradient, Matrix<Element> in,
                                    Matrix<int32_t> positions, int64_t run) {
  const int64_t column = (int64_t{blockIdx.x} * warp_size + threadIdx.x) * pack_size;
  if (column >= in.columns) return;
  const int64_t lag = blockDim.y - 1 - threadIdx.y;
  Pack sum{};
  for (int64_t token = blockIdx.y * run; token < std::min(in.rows, (blockIdx.y + 1) * run); ++token) {
    if (positions(token) < lag) continue;
    const Pack dy = out_gradient.load(token, column);
    const Pack x = in.load(token - lag, column);
    each([&](int i) { sum[i] = fmaf(dy[i], x[i], sum[i]); });
  }
  partials.store(int64_t{blockIdx.y} * blockDim.y + threadIdx.y, column, sum);
}

// The Team of delta_rule.h.
struct OneBlock {
  static constexpr int strip = 1;

  template <bool transposed>
  __device__ __forceinline__ static void load_square(float (&to)[4][4], const FloatMatrix& from, int row, int column) {
    each<4>([&](int i) {
      const float4 four =
          *reinterpret_cast<const float4*>(transposed ? &from(column + i, row) : &from(row + i, column));
      const float values[4] = {four.x, four.y, four.z, four.w};
      each<4>([&](int j) { (transposed ? to[j][i] : to[i][j]) = values[j]; });
    });
  }

  // A thread takes 4 x 4 of the output, and half a warp 16 x 16.
  template <bool transpose_a, bool transpose_b>
  __device__ __forceinline__ void multiply(const FloatMatrix& out, const FloatMatrix& a, const FloatMatrix& b,
                                           bool accumulate) const {
    const int across = out.columns / 16;
    const int depth = transpose_a ? a.rows : a.columns;
    for_items(out.rows * across, [&](int index) {
      const int row = index / 16 / across * 16 + index % 16 / 4 * 4;
      const int column = index / 16 % across * 16 + index % 4 * 4;
      float sums[4][4] = {};
      if (accumulate) load_square<false>(sums, out, row, column);
#pragma unroll 2
      for (int first = 0; first < depth; first += 4) {
        float left[4][4];
        float right[4][4];
        load_square<transpose_a>(left, a, row, first);
        load_square<transpose_b>(right, b, first, column);
        each<4>([&](int k) {
          each<16>([&](int i) { sums[i / 4][i % 4] = fmaf(left[i / 4][k], right[k][i % 4], sums[i / 4][i % 4]); });
        });
      }
      each<4>([&](int i) {
        *reinterpret_cast<float4*>(&out(row + i, column)) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
      });
    });
  }

  template <class Body>
  __device__ __forceinline__ void for_items(int count, const Body& body) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < count; index += block_size) body(index);
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ void for_strips(int columns, const Body& body) const {
    for_items(columns, body);
  }

  template <class Body>
  __device__ __forceinline__ void for_elements(const FloatMatrix& shape, const Body& body) const {
    for_items(shape.rows * shape.columns, [&](int index) { body(index / shape.columns, index % shape.columns); });
  }

  // Four lanes share a row.
  template <class Term, class Take>
  __device__ __forceinline__ void sum_rows(const FloatMatrix& shape, const Term& term, const Take& take) const {
    for_items(4 * shape.rows, [&](int index) {
      float sum = 0;
      for (int j = index % 4; j < shape.columns; j += 4) sum += term(index / 4, j);
      sum = across_lanes<4>(sum);
      if (index % 4 == 0) take(index / 4, sum);
    });
  }

  template <class Element>
  __device__ __forceinline__ void load(const FloatMatrix& to, const Matrix<Element>& from,
                                       const TensorPart& part) const {
    for_elements(to, [&](int i, int j) {
      to(i, j) = i < part.rows && j < part.columns ? widened(from(part.first_row + i, part.first_column + j)) : 0;
    });
  }
  template <class Element>
  __device__ __forceinline__ void store(const Matrix<Element>& to, const TensorPart& part,
                                        const FloatMatrix& from) const {
    for_elements(from, [&](int i, int j) {
      if (i < part.rows && j < part.columns) assign(to(part.first_row + i, part.first_column + j), from(i, j));
    });
  }
};

template <class Element, bool backward>
__global__ void __launch_bounds__(block_size, 1)
    delta_rule_kernel(const __grid_constant__ DeltaOperands<Matrix<Element>, Matrix<float>> operands,
                      Matrix<float> memory, const int32_t* offsets, int tasks) {
  const auto heads = static_cast<int>(operands.shape.value_heads);
  for (auto task = static_cast<int>(blockIdx.x); task < tasks; task += static_cast<int>(gridDim.x)) {
    const int32_t* row = offsets + task / heads;
    if constexpr (backward) {
      run_delta_rule_backward(OneBlock{}, &memory(blockIdx.x), operands, task % heads, row[0], row[1]);
    } else {
      run_delta_rule(OneBlock{}, &memory(blockIdx.x), operands, task % heads, row[0], row[1]);
    }
  }
}

template <bool backward>
void launch_delta_rule(Queue queue, const DeltaRule& rule, const Tensor& out, const Tensor& carried,
                       const DeltaGradients& gradients) {
  const int32_t* offsets = take_numbers(queue, rule.row_offsets);
  const int64_t tasks = (std::ssize(rule.row_offsets) - 1) * rule.shape.value_heads;
  const int64_t floats = delta_scratch_floats(rule.shape);
  const int64_t room = queue.scratch.bytes() / (floats * size_of(DType::fp32));
  const Tensor memory = queue.take(DType::fp32, std::clamp<int64_t>(room, 1, std::max<int64_t>(tasks, 1)), floats);
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, backward ? "delta rule backward" : "delta rule", delta_rule_kernel<Element, backward>,
           {block_count(memory.rows), block_size},
           delta_operands<Matrix<Element>, Matrix<float>>(rule, out, carried, gradients), memory, offsets,
           static_cast<int>(block_count(tasks)));
  });
}

}  // namespace

void CudaDeltaNetKernels::convolve(const Tensor& out, const Tensor& in, const Tensor& taps, const Tensor& positions,
                                   bool backward) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue_, "convolve", convolve_kernel<Element>, pack_grid(in), out, in, taps, positions, backward);
  });
}

void CudaDeltaNetKernels::tap_gradient(const Tensor& gradient, const Tensor& out_gradient, const Tensor& in,
                                       const Tensor& positions) {
  Queue queue = queue_;
  const int64_t most_runs = std::clamp<int64_t>(queue.scratch.bytes() / gradient.bytes(), 1, 64);
  const int64_t run = std::max<int64_t>(64, divide_up(in.rows, most_runs));
  const Tensor partials = queue.take(DType::fp32, divide_up(in.rows, run), gradient.elements());
  const Grid grid{{block_count(divide_up(in.columns, warp_size * pack_size)), block_count(partials.rows)},
                  {warp_size, block_count(gradient.rows)}};
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "gradient of a convolution's taps", tap_gradient_kernel<Element>, grid,
           partials.reshaped(partials.rows * gradient.rows, gradient.columns), out_gradient, in, positions, run);
  });
  fill(queue, gradient, 0);
  add_partial_sums(queue, std::array{PartialSums{gradient.row<float>(), partials}});
}

void CudaDeltaNetKernels::delta_rule(const Tensor& out, const DeltaRule& rule, const Tensor& carried) {
  launch_delta_rule<false>(queue_, rule, out, carried, {});
}

void CudaDeltaNetKernels::delta_rule_backward(const DeltaGradients& gradients, const Tensor& out_gradient,
                                              const DeltaRule& rule) {
  launch_delta_rule<true>(queue_, rule, out_gradient, {}, gradients);
}

}  // namespace shardwise::cuda
