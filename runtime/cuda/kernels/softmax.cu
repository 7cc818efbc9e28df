// What lies between the matrix multiplications of blocked attention: a warp for each query of each head.
#include <cfloat>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

struct SoftmaxProblem {
  ScoreBlock block;
  int64_t group;
  int64_t reach;
  bool causal;
  float scale;
  Noise noise;
};

SoftmaxProblem problem_of(const ScoreBlock& block, const Attention& attention) {
  return {block, attention.group, attention.reach(), attention.causal, attention.scale, attention.dropout};
}

struct Query {
  __device__ Query(const SoftmaxProblem& its_problem, int64_t row)
      : problem(its_problem),
        position(problem.block.first_query + row % problem.block.queries),
        token(problem.block.first_token + position),
        head(problem.block.first_head + row / problem.block.queries * problem.group),
        noise_key(problem.noise.key(token, head)) {}

  __device__ bool sees(int64_t column) const {
    const int64_t key = problem.block.first_key + column;
    return problem.causal ? key <= position && position - key < problem.reach : key < problem.block.end_key;
  }
  __device__ float dropped(float weight, int64_t column) const {
    return problem.noise ? problem.noise.apply(weight, noise_key, problem.block.first_key + column) : weight;
  }

  const SoftmaxProblem& problem;
  int64_t position, token, head;
  uint64_t noise_key;
};

template <class Element>
__global__ void softmax_kernel(Matrix<Element> weights, Matrix<float> logsumexp, Matrix<float> scores,
                               const __grid_constant__ SoftmaxProblem problem) {
  const int64_t row = warp_row();
  if (row >= scores.rows) return;
  const Query query(problem, row);
  float maximum = -FLT_MAX;
  for_packs(scores.columns, warp_size, [&](int64_t column) {
    const Pack x = scores.load(row, column);
    each([&](int i) { maximum = query.sees(column + i) ? fmaxf(maximum, x[i] * problem.scale) : maximum; });
  });
  maximum = across_lanes(maximum, Larger{});
  const auto exponentials = [&](int64_t column) {
    Pack x = scores.load(row, column);
    each([&](int i) { x[i] = query.sees(column + i) ? expf(fmaf(x[i], problem.scale, -maximum)) : 0; });
    return x;
  };
  float sum = 0;
  for_packs(scores.columns, warp_size, [&](int64_t column) {
    const Pack x = exponentials(column);
    each([&](int i) { sum += x[i]; });
  });
  sum = across_lanes(sum);
  const float share = 1 / sum;
  for_packs(scores.columns, warp_size, [&](int64_t column) {
    Pack x = exponentials(column);
    each([&](int i) { x[i] = query.dropped(x[i] * share, column + i); });
    weights.store(row, column, x);
  });
  if (threadIdx.x == 0) logsumexp(query.token, query.head) = maximum + logf(sum);
}

template <class Element>
struct Gradient {
  Matrix<Element> weights, score_gradients;
  Matrix<float> scores, weight_gradients, logsumexp, row_terms;
};

template <class Element>
__global__ void softmax_backward_kernel(Gradient<Element> t, const __grid_constant__ SoftmaxProblem problem) {
  const int64_t row = warp_row();
  if (row >= t.scores.rows) return;
  const Query query(problem, row);
  const float row_logsumexp = t.logsumexp(query.token, query.head);
  const float row_term = t.row_terms(query.token, query.head);
  for_packs(t.scores.columns, warp_size, [&](int64_t column) {
    Pack kept = t.scores.load(row, column);
    Pack gradient = t.weight_gradients.load(row, column);
    each([&](int i) {
      const bool seen = query.sees(column + i);
      const float weight = seen ? expf(fmaf(kept[i], problem.scale, -row_logsumexp)) : 0;
      kept[i] = query.dropped(weight, column + i);
      gradient[i] = seen ? fmaf(kept[i], gradient[i], -weight * row_term) * problem.scale : 0;
    });
    t.weights.store(row, column, kept);
    t.score_gradients.store(row, column, gradient);
  });
}

constexpr int lanes_per_head = 8;

template <class Element>
__global__ void row_terms_kernel(Matrix<float> row_terms, Matrix<Element> out_gradient, Matrix<Element> out) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  const int64_t token = index / row_terms.columns;
  const int64_t head = index % row_terms.columns;
  const int64_t size = out.columns / row_terms.columns;
  out.columns = out_gradient.columns = (head + 1) * size;  // so that a pack ends with the head
  float dot = 0;
  if (token < out.rows) {
    for_packs(size, lanes_per_head, [&](int64_t column) {
      const Pack dy = out_gradient.load(token, head * size + column);
      const Pack y = out.load(token, head * size + column);
      each([&](int i) { dot = fmaf(dy[i], y[i], dot); });
    });
  }
  dot = across_lanes<lanes_per_head>(dot);
  if (token < out.rows && threadIdx.x == 0) row_terms(token, head) = dot;
}

}  // namespace

void softmax(const Queue& queue, const Tensor& weights, const Tensor& logsumexp, const Tensor& scores,
             const ScoreBlock& block, const Attention& attention) {
  with_type(weights.type, [&]<class Element>(Element) {
    launch(queue, "softmax", softmax_kernel<Element>, warp_grid(scores.rows), weights, logsumexp, scores,
           problem_of(block, attention));
  });
}

void softmax_backward(const Queue& queue, const SoftmaxGradient& tensors, const ScoreBlock& block,
                      const Attention& attention) {
  with_type(tensors.weights.type, [&]<class Element>(Element) {
    launch(queue, "softmax backward", softmax_backward_kernel<Element>, warp_grid(tensors.scores.rows),
           {tensors.weights, tensors.score_gradients, tensors.scores, tensors.weight_gradients, tensors.logsumexp,
            tensors.row_terms},
           problem_of(block, attention));
  });
}

void find_row_terms(const Queue& queue, const Tensor& row_terms, const Tensor& out_gradient, const Tensor& out) {
  constexpr int heads_per_block = 16;
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, "row terms", row_terms_kernel<Element>,
           {block_count(divide_up(row_terms.elements(), heads_per_block)), {lanes_per_head, heads_per_block}},
           row_terms, out_gradient, out);
  });
}

}  // namespace shardwise::cuda
