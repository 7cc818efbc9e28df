// What the two kernels of flash attention's backward pass share. With P the softmax, and D each query's dO . O:
//   dV = P' dO,  dS = P * (dO V' - D),  dQ = dS K,  dK = dS' Q.
// One kernel owns queries and one owns keys. Both form the scores and dO V', which makes seven matrix multiplications
// where five would do; but one kernel would have to add up dQ with atomics, and then a run would not repeat itself.
//
// A fragment that a warp loads from shared memory serves all the rows that the warp owns. Above heads of 64, the
// registers hold both left factors for only 16 rows, and the loads then take longer than the multiplications. So warps
// work in pairs on 32 rows: one forms the scores and the other dO V', and they exchange results through shared memory.
#pragma once

#include "runtime/cuda/flash_limits.h"
#include "runtime/cuda/kernels/flash/flash.cuh"

namespace shardwise::cuda {

// What backward knows of a query. The query kernel leaves it for the key kernel. A row's padding has zeros here and in
// its tiles, and so adds nothing.
struct alignas(16) QueryTerms {
  float row_logsumexp;  // in base 2
  float row_term;       // D, times the scale
  uint64_t noise_key;
};
static_assert(sizeof(QueryTerms) == query_term_bytes);

// Whether this is the warp of its pair that forms the scores.
__device__ inline bool forms_scores() { return warp() % 2 == 0; }

// For a bias's gradient: the sums down the columns of what each warp writes. It is absent where none are wanted.
struct WarpSums {
  // `token` is the warp's first in its row, and `column` counts from the first that this kernel writes.
  template <int rows, int columns>
  __device__ __forceinline__ void store(const Fragments<rows, columns>& result, const BlockWork& work, int token,
                                        int column, int count) const {
    if (!sums || token >= work.mask.length) return;
    result.store_column_sums(&sums(work.row * warps_in_row + token / rows, column), work.mask.length - token, count);
  }

  Matrix<float> sums;
  int64_t warps_in_row = 0;
};

template <class Element>
struct BackwardTensors {
  BackwardTensors(const FlashGradients& all, const WarpSums& its_warp_sums)
      : qkv_gradient(all.qkv_gradient),
        out_gradient(all.out_gradient),
        out(all.out),
        qkv(all.qkv),
        logsumexp(all.logsumexp),
        terms(all.terms.row<QueryTerms>()),
        warp_sums(its_warp_sums) {}

  __device__ QueryTerms& terms_of(int token, int head) const { return terms[head * qkv.rows + token]; }

  Matrix<Element> qkv_gradient, out_gradient, out, qkv;
  Matrix<float> logsumexp;
  QueryTerms* terms;
  WarpSums warp_sums;
};

// Turns S and dO V' into P after dropout and dS. `terms` gives an element's row_logsumexp(), row_term() and
// noise_key(), and key(band, column) the position of its key. The test for dropout stands outside the loops, so that no
// score has a branch.
template <class Scores, class Terms, class Key>
__device__ __forceinline__ void differentiate(const Problem& p, Scores& scores, Scores& gradients, const Terms& terms,
                                              const Key& key) {
  const auto with_factor = [&](const auto& dropout_factor) {
    scores.for_each_with(gradients, [&](float& score, float& gradient, int band, int column) {
      const float weight = exp2f(fmaf(score, p.scale * log2_e, -terms.row_logsumexp(band, column)));
      const float factor = dropout_factor(band, column);
      score = weight * factor;
      gradient = weight * fmaf(gradient, factor * p.scale, -terms.row_term(band, column));
    });
  };
  if (p.noise) {
    with_factor([&](int band, int column) {
      return p.noise.keeps(terms.noise_key(band, column), key(band, column)) ? p.noise.scale : 0;
    });
  } else {
    with_factor([](int /*band*/, int /*column*/) { return 1.0F; });
  }
}

// Calls start(warp sums), which launches a kernel that writes the gradient's `count` columns from `first` on, and then
// adds those columns' sums to the tensors' column_sums, if they are wanted. Each of its warps writes `warp_tokens`
// rows.
template <class Start>
void with_column_sums(const FlashLaunch& flash, const FlashGradients& tensors, int warp_tokens, int64_t first,
                      int64_t count, const Start& start) {
  if (!tensors.column_sums) return start(WarpSums{});
  const Tensor target = tensors.column_sums.column_range(first, count);
  const int64_t warps_in_row = divide_up(flash.longest, warp_tokens);
  const Tensor sums = Tensor::dense(flash.queue.scratch.data, DType::fp32, flash.rows() * warps_in_row, count);
  if (sums.bytes() > flash.queue.scratch.bytes()) {
    start(WarpSums{});
    return add_column_sums(flash.queue, target, tensors.qkv_gradient.column_range(first, count));
  }
  if (flash.rows() * flash.longest > tensors.qkv.rows) fill(flash.queue, sums, 0);  // a shorter row has fewer warps
  start(WarpSums{sums, warps_in_row});
  add_partial_sums(flash.queue, std::array{PartialSums{target.row<float>(), sums}});
}

}  // namespace shardwise::cuda
