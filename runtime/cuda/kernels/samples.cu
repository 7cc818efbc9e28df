// Sums over lists of rows, and the losses on one score for each row.
#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

template <class Element>
__global__ void sum_rows_kernel(Matrix<Element> out, Matrix<Element> in, Matrix<int32_t> offsets,
                                Matrix<int32_t> members, Matrix<float> factors) {
  const Place place(out);
  if (!place.inside) return;
  const int64_t end = offsets ? offsets(place.row + 1) : place.row + 1;
  Pack sum{};
  for (int64_t at = offsets ? offsets(place.row) : place.row; at < end; ++at) {
    const int64_t member = members ? members(at) : at;
    const float factor = factors ? factors(member) : 1;
    const Pack term = in.load(member, place.column);
    each([&](int i) { sum[i] = fmaf(factor, term[i], sum[i]); });
  }
  out.store(place, sum);
}

__global__ void score_samples_kernel(SampleScorer<float> score) {
  const int64_t sample = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (sample < score.samples) score(sample);
}

}  // namespace

void sum_rows(const Queue& queue, const Tensor& out, const Tensor& in, const RowSums& sums) {
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, "sum rows", sum_rows_kernel<Element>, pack_grid(out), out, in, sums.offsets, sums.members,
           sums.factors);
  });
}

void score_samples(const Queue& queue, const SampleScores& tensors, const SampleLoss& loss) {
  launch(queue, "score samples", score_samples_kernel,
         {block_count(divide_up(tensors.terms.columns, warp_size)), warp_size}, SampleScorer<float>(tensors, loss));
}

}  // namespace shardwise::cuda
