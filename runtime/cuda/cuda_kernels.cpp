#include "runtime/cuda/cuda_kernels.h"

#include <algorithm>
#include <utility>

#include "runtime/cuda/blocked_attention.h"
#include "runtime/cuda/cudnn/attention.h"
#include "runtime/cuda/flash_limits.h"
#include "runtime/error.h"

namespace shardwise::cuda {
namespace {

int attribute_of_gpu(cudaDeviceAttr attribute) {
  int gpu = 0;
  int value = 0;
  check(cudaGetDevice(&gpu), "asking for the GPU");
  check(cudaDeviceGetAttribute(&value, attribute, gpu), "asking for the GPU's limits");
  return value;
}

class CudaKernels final : public Kernels {
 public:
  CudaKernels(cudaStream_t stream, cudaMemcpyKind copies, int64_t& optimizer_launches)
      : partial_sums_(allocate_on_device(partial_sum_bytes)),
        queue_{.stream = stream,
               .partial_sums = partial_sums_.get(),
               .architecture = kernel_architecture(),
               .most_shared_bytes = attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin),
               .multiprocessors = attribute_of_gpu(cudaDevAttrMultiProcessorCount)},
        copies_(copies),
        optimizer_launches_(optimizer_launches) {}

  void* gpu_stream() const override { return queue_.stream; }

  void use_workspace(const Tensor& workspace) override {
    queue_.scratch = workspace;
    const Tensor scratch = queue_.take(DType::byte, 1, scratch_bytes);
    attention_memory_ = std::exchange(queue_.scratch, scratch);
  }

  void choose(const KernelChoices& choices) override {
    matmul_.choose(choices);
    attention_kernel_ = choices.attention;
  }

  void copy(const Tensor& to, const Tensor& from) override {
    expect(to.bytes() == from.bytes(), "a copy's two sides differ in size");
    if (to.bytes() > 0) check(cudaMemcpyAsync(to.data, from.data, to.bytes(), copies_, queue_.stream), "a copy");
  }
  void zero(const Tensor& tensor) override { cuda::fill(queue_, tensor, 0); }
  void set_byte(uint8_t* to, uint8_t value) override {
    cuda::fill(queue_, Tensor::dense(to, DType::byte, 1, 1), value);
  }
  void convert(const Tensor& to, const Tensor& from) override { cuda::convert(queue_, to, from); }
  void transpose(const Tensor& to, const Tensor& from, bool accumulate) override {
    cuda::transpose(queue_, to, from, accumulate);
  }
  void dequantize(const Tensor& out, const Tensor& blocks) override { cuda::dequantize(queue_, out, blocks); }

  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) override {
    matmul_.multiply(queue_, out, a, b, product);
  }
  void matmul_with_dropout(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                           Dropped dropped, const Dropout& dropout, const Tensor& spare) override {
    check_matmul(out, a, b, product);
    if (!try_narrow_matmul(queue_, out, a, b, product, dropped, dropout))
      Kernels::matmul_with_dropout(out, a, b, product, dropped, dropout, spare);
  }
  void add_column_sums(const Tensor& sums, const Tensor& matrix) override {
    cuda::add_column_sums(queue_, sums, matrix);
  }

  void embed(const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) override {
    cuda::embed(queue_, out, table, ids, accumulate);
  }
  void embed_backward(const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                      int32_t skipped) override {
    cuda::embed_backward(queue_, table_gradient, ids, out_gradient, skipped);
  }

  void sum_rows(const Tensor& out, const Tensor& in, const RowSums& sums) override {
    cuda::sum_rows(queue_, out, in, sums);
  }

  void layer_norm(const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                  float epsilon) override {
    check_norm(norm);
    cuda::layer_norm(queue_, out, statistics, in, norm, epsilon);
  }
  void layer_norm_backward(const Tensor& in_gradient, const Norm& gradients, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& statistics, const Tensor& weight,
                           const Tensor& residual_gradient, const NormColumnSums& column_sums) override {
    check_norm(gradients);
    cuda::layer_norm_backward(
        queue_, {in_gradient, gradients, out_gradient, in, statistics, weight, residual_gradient, column_sums});
  }

  void activate(const Tensor& out, const Tensor& in, Activation activation) override {
    cuda::activate(queue_, out, in, activation);
  }
  void activate_backward(const Tensor& gradient, const Tensor& in, Activation activation, const Tensor& out,
                         const Tensor& column_sums) override {
    cuda::activate_backward(queue_, gradient, in, activation, out, column_sums);
  }
  void gate(const Tensor& out, const GatePair& in, Activation activation) override {
    cuda::gate(queue_, out, in, activation);
  }
  void gate_backward(const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in, Activation activation,
                     const Tensor& out, const Tensor& column_sums) override {
    cuda::gate_backward(queue_, in_gradient, out_gradient, in, activation, out, column_sums);
  }

  void rotate(const Tensor& out, const Tensor& in, const Rope& rope, bool backward) override {
    cuda::rotate(queue_, out, in, rope, backward);
  }

  void dropout_add(const Tensor& out, const Tensor& in, const Tensor& residual, const Dropout& dropout,
                   const Tensor& column_sums) override {
    cuda::dropout_add(queue_, out, in, residual, dropout, column_sums);
  }

  void attend(const Tensor& out, const Tensor& logsumexp, const Tensor& qkv, const Attention& attention) override {
    if (attention_kernel_ == AttentionKernel::cudnn) return in_cudnn({out, logsumexp, qkv}, attention);
    if (flash_takes(attention, {qkv, out})) return flash_forward(queue_, out, logsumexp, qkv, attention);
    BlockedAttention{queue_, matmul_, Carver(attention_memory_), qkv, attention}.forward(out, logsumexp);
  }
  void attend_backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                       const Tensor& logsumexp, const Tensor& qkv, const Attention& attention,
                       const Tensor& column_sums) override {
    Carver memory(attention_memory_);
    if (attention_kernel_ == AttentionKernel::own && flash_takes(attention, {qkv, qkv_gradient, out_gradient, out})) {
      const Tensor terms = memory.take(DType::byte, logsumexp.elements(), query_term_bytes);
      const FlashGradients tensors{qkv_gradient, out_gradient, out, logsumexp, qkv, column_sums, terms};
      flash_query_gradient(queue_, tensors, attention);
      return flash_key_gradient(queue_, tensors, attention);
    }
    if (attention_kernel_ == AttentionKernel::cudnn) {
      in_cudnn({out, logsumexp, qkv, qkv_gradient, out_gradient}, attention);
    } else {
      const Tensor row_terms = memory.take(DType::fp32, logsumexp.rows, logsumexp.columns);
      find_row_terms(queue_, row_terms, out_gradient, out);
      BlockedAttention{queue_, matmul_, memory, qkv, attention}.backward(qkv_gradient, out_gradient, logsumexp,
                                                                         row_terms);
    }
    if (column_sums) add_column_sums(column_sums, qkv_gradient);
  }

  void cross_entropy(const Tensor& losses, const Tensor& gradient, const Tensor& logits, const Tensor& targets,
                     float weight, const Tensor& token_weights) override {
    cuda::cross_entropy(queue_, losses, gradient, logits, targets, weight, token_weights);
  }

  void score_samples(const SampleScores& tensors, const SampleLoss& loss) override {
    cuda::score_samples(queue_, tensors, loss);
  }

  void round_stochastically(const Tensor& to, const Tensor& from, const RoundingNoise& noise) override {
    cuda::round_stochastically(queue_, to, from, noise);
  }

  void add_sum(ExactSum* total, const Tensor& values) override { add_powers(queue_, total, values, /*squared=*/false); }
  void add_squares(ExactSum* total, const Tensor& values) override {
    add_powers(queue_, total, values, /*squared=*/true);
  }
  void sum_parts(const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row, bool accumulate) override {
    cuda::sum_parts(queue_, sum, parts, own, own_row, accumulate);
  }

  void add_totals(const Tensor& sum, const Tensor& ranks) override { cuda::add_totals(queue_, sum, ranks); }
  void finalize_step(const Tensor& result, const Tensor& ranks, const GradientScaling& scaling) override {
    cuda::finalize_step(queue_, result, ranks, scaling);
  }
  void adamw(const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) override {
    ++optimizer_launches_;
    cuda::adamw(queue_, slice, step, verdict);
  }

  void momentum_update(const MomentumSlice& slice, const MomentumStep& step, const GradientVerdict* verdict) override {
    ++optimizer_launches_;
    cuda::momentum_update(queue_, slice, step, verdict);
  }
  void find_unit_factor(GradientVerdict* verdict, const ExactSum* squares) override {
    cuda::find_unit_factor(queue_, verdict, squares);
  }

  ExpertKernels& experts() override { return experts_; }
  DeltaNetKernels& delta_net() override { return delta_net_; }

 private:
  void in_cudnn(const CudnnOperands& tensors, const Attention& attention) {
    if (!cudnn_) {
      cudnn_ =
          std::make_unique<CudnnAttention>(queue_.stream, 10 * attribute_of_gpu(cudaDevAttrComputeCapabilityMajor) +
                                                              attribute_of_gpu(cudaDevAttrComputeCapabilityMinor));
    }
    cudnn_->run(queue_, attention_memory_, tensors, attention);
  }

  // The first tensor is qkv.
  bool flash_takes(const Attention& attention, std::initializer_list<Tensor> tensors) const {
    const Tensor& qkv = *tensors.begin();
    return flash_obstacle(qkv.type, attention.head_size(qkv), queue_.architecture).empty() && attention.scale > 0 &&
           std::ranges::all_of(tensors, [&](const Tensor& tensor) {
             return tensor.type == qkv.type && tensor.stride <= INT32_MAX && has_aligned_rows(tensor);
           });
  }

  DeviceMemory partial_sums_;  // the comm stream sums too, and has no workspace
  Queue queue_;
  cudaMemcpyKind copies_;
  Tensor attention_memory_;
  AttentionKernel attention_kernel_ = AttentionKernel::own;
  std::unique_ptr<CudnnAttention> cudnn_;  // made on first use
  CublasMatmul matmul_;
  CudaExpertKernels experts_{queue_};
  CudaDeltaNetKernels delta_net_{queue_};
  int64_t& optimizer_launches_;
};

}  // namespace

std::unique_ptr<Kernels> make_kernels(cudaStream_t stream, cudaMemcpyKind copies, int64_t& optimizer_launches) {
  return std::make_unique<CudaKernels>(stream, copies, optimizer_launches);
}

}  // namespace shardwise::cuda
