// Gated DeltaNet: its short convolution, and the delta rule with one thread for each row and value head.
#if defined(SHARDWISE_KERNELS_DELTA_NET_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_DELTA_NET_TOGGLE
#undef SHARDWISE_KERNELS_DELTA_NET_TOGGLE
#else
#define SHARDWISE_KERNELS_DELTA_NET_TOGGLE
#endif

#include "runtime/cpu/kernels/patch-inl.h"
#include "runtime/numerics/delta_rule.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// The Team of delta_rule.h. Its loops have a fixed innermost length, so that the compiler vectorises them.
class OneThread {
 public:
  static constexpr int strip = DeltaChunk::multiple;

  explicit OneThread(Carver& memory)
      : transposed_(memory.take(DType::fp32, DeltaShape::largest_head, DeltaShape::largest_head + strip)) {}

  template <bool transpose_a, bool transpose_b>
  void multiply(const FloatMatrix& out, const FloatMatrix& a, const FloatMatrix& b, bool accumulate) const {
    Tensor right = tensor_of(b);
    if (transpose_b) {
      right = transposed_.reshaped(b.columns, b.rows + strip).column_range(0, b.rows);
      transpose_block(right, tensor_of(b));
    }
    multiply_in_cache<transpose_a>(tensor_of(out), tensor_of(a), right, accumulate);
  }

  template <class Body>
  void for_items(int count, const Body& body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  HWY_FLATTEN void for_strips(int columns, const Body& body) const {
    for (int first = 0; first < columns; first += strip) body(first);
  }

  template <class Body>
  HWY_FLATTEN void for_elements(const FloatMatrix& shape, const Body& body) const {
    for (int i = 0; i < shape.rows; ++i) {
      for (int first = 0; first < shape.columns; first += strip) {
#if HWY_COMPILER_CLANG == 0
#pragma GCC ivdep
#endif
        for (int l = 0; l < strip; ++l) body(i, first + l);
      }
    }
  }

  template <class Term, class Take>
  HWY_FLATTEN void sum_rows(const FloatMatrix& shape, const Term& term, const Take& take) const {
    for (int i = 0; i < shape.rows; ++i) {
      std::array<float, strip> sums{};
      for (int first = 0; first < shape.columns; first += strip) {
        for (int l = 0; l < strip; ++l) sums[l] += term(i, first + l);
      }
      Vector sum = hn::Zero(floats);
      for (int l = 0; l < strip; l += lanes) sum += hn::LoadU(floats, &sums[l]);
      take(i, lane_sum(sum));
    }
  }

  void load(const FloatMatrix& to, const Tensor& from, const TensorPart& part) const {
    if (part.rows < to.rows || part.columns < to.columns) std::fill_n(to.data, to.rows * to.stride, 0);
    if (part.rows > 0) fetch_block(corner_of(to, part), part_of(from, part));
  }
  void store(const Tensor& to, const TensorPart& part, const FloatMatrix& from) const {
    convert_block(part_of(to, part), corner_of(from, part));
  }

 private:
  static Tensor tensor_of(const FloatMatrix& matrix) {
    return Tensor::dense(matrix.data, DType::fp32, matrix.rows, matrix.stride).column_range(0, matrix.columns);
  }
  static Tensor part_of(const Tensor& tensor, const TensorPart& part) {
    return tensor.row_range(part.first_row, part.rows).column_range(part.first_column, part.columns);
  }
  static Tensor corner_of(const FloatMatrix& matrix, const TensorPart& part) {
    return part_of(tensor_of(matrix), {0, part.rows, 0, part.columns});
  }

  Tensor transposed_;
};

// How many tokens from `token` on, up to `most`, lie in its row: going back, or with `forwards` on.
inline int64_t tokens_in_reach(const Tensor& positions, int64_t token, int64_t most, bool forwards) {
  if (!forwards) return std::min<int64_t>(most, *positions.row<int32_t>(token) + 1);
  int64_t count = 1;
  while (count < most && token + count < positions.rows && *positions.row<int32_t>(token + count) >= count) ++count;
  return count;
}

class CpuDeltaNetKernels final : public DeltaNetKernels {
 public:
  explicit CpuDeltaNetKernels(Workers& workers) : workers_(workers) {}

  void convolve(const Tensor& out, const Tensor& in, const Tensor& taps, const Tensor& positions,
                bool backward) override {
    with_type(in.type, [&]<class Element>(Element) {
      workers_.for_rows(in, [&](int64_t token) {
        const int64_t lags = tokens_in_reach(positions, token, taps.rows, backward);
        const int64_t step = backward ? in.stride : -in.stride;
        const Element* x = in.row<Element>(token);
        const Element* last_tap = taps.row<Element>(taps.rows - 1);
        Element* y = out.row<Element>(token);
        for_vectors(in.columns, [=, tap_stride = taps.stride](int64_t i, int64_t n) {
          Vector sum = hn::Zero(floats);
          for (int64_t lag = 0; lag < lags; ++lag)
            sum = hn::MulAdd(load(x + lag * step + i, n), load(last_tap - lag * tap_stride + i, n), sum);
          store(sum, y + i, n);
        });
      });
    });
  }

  void tap_gradient(const Tensor& gradient, const Tensor& out_gradient, const Tensor& in,
                    const Tensor& positions) override {
    zero(workers_, gradient);
    with_type(in.type, [&]<class Element>(Element) {
      workers_.for_column_bands(in, [&](int64_t first, int64_t count) {
        for (int64_t token = 0; token < in.rows; ++token) {
          const Element* dy = out_gradient.row<Element>(token) + first;
          for (int64_t lag = tokens_in_reach(positions, token, gradient.rows, /*forwards=*/false) - 1; lag >= 0;
               --lag) {
            const Element* x = in.row<Element>(token - lag) + first;
            float* sums = gradient.row<float>(gradient.rows - 1 - lag) + first;
            for_vectors(count, [=](int64_t i, int64_t n) {
              store(hn::MulAdd(load(dy + i, n), load(x + i, n), load(sums + i, n)), sums + i, n);
            });
          }
        }
      });
    });
  }

  void delta_rule(const Tensor& out, const DeltaRule& rule, const Tensor& carried) override {
    for_heads(rule, delta_operands<Tensor, Tensor>(rule, out, carried), run_delta_rule<OneThread, Operands>);
  }
  void delta_rule_backward(const DeltaGradients& gradients, const Tensor& out_gradient,
                           const DeltaRule& rule) override {
    for_heads(rule, delta_operands<Tensor, Tensor>(rule, out_gradient, {}, gradients),
              run_delta_rule_backward<OneThread, Operands>);
  }

 private:
  using Operands = DeltaOperands<Tensor, Tensor>;

  template <class Run>
  void for_heads(const DeltaRule& rule, const Operands& operands, const Run& run) {
    const int64_t heads = rule.shape.value_heads;
    const int64_t tasks = (std::ssize(rule.row_offsets) - 1) * heads;
    workers_.for_each_with_workspace(workers_.workspace(), tasks, [&](int64_t task, Worker& worker) {
      const OneThread team(worker.memory);
      const Tensor memory = worker.memory.take(DType::fp32, 1, delta_scratch_floats(rule.shape));
      run(team, memory.row<float>(), operands, task % heads, rule.row_offsets[task / heads],
          rule.row_offsets[task / heads + 1]);
    });
  }

  Workers& workers_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
