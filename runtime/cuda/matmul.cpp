// cuBLASLt is column-major. A row-major array is its own transpose there, so out = a b is asked for as out' = b' a'.
#include "runtime/cuda/matmul.h"

#include <algorithm>
#include <bit>

#include "runtime/cuda/workspace.h"
#include "runtime/error.h"

namespace shardwise::cuda {
namespace {

// Rows of any length give ever new shapes.
constexpr size_t most_descriptors = 1 << 14;
// The heuristic may offer an algorithm that the multiplication itself then refuses.
constexpr int most_algorithms = 4;

void check_cublas(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(fmt::format("{} failed in cuBLASLt: {}", doing, cublasLtGetStatusString(status)));
}

bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

template <class Value>
void set(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t name, const Value& value) {
  check_cublas(cublasLtMatmulDescSetAttribute(&operation, name, static_cast<const void*>(&value), sizeof(Value)),
               "describing a matrix multiplication");
}
template <class Value>
void set(cublasLtMatrixLayoutOpaque_t& layout, cublasLtMatrixLayoutAttribute_t name, Value value) {
  check_cublas(cublasLtMatrixLayoutSetAttribute(&layout, name, &value, sizeof(value)), "describing a matrix");
}
template <class Value>
void set(cublasLtMatmulPreferenceOpaque_t& preference, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  check_cublas(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(value)), "stating a preference");
}

cudaDataType_t library_type(DType type) {
  if (type == DType::fp32) return CUDA_R_32F;
  return type == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// Of every matrix in a batch. Nothing gains from more than 16 bytes, and fewer cases mean fewer descriptors.
uint32_t alignment_of(const Tensor& tensor, int64_t batch_stride = 0) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | (batch_stride * size_of(tensor.type)) | 16);
}

}  // namespace

void CublasMatmul::multiply(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b,
                            const MatmulOptions& product, const Batches& batches) {
  check_matmul(out, a, b, product);
  expect(queue.scratch.bytes() == scratch_bytes, "a kernel needs a workspace, and was given none");
  if (out.elements() == 0) return;

  const auto in_library = [&](const MatmulOptions& asked) {
    return !choices_.plain_matmul && attempt(queue, out, a, b, asked, batches);
  };
  const bool fusible = !product.bias || (product.bias.type == out.type && alignment_of(product.bias) == 16);
  if (fusible && in_library(product)) return;
  if (!product.bias) return plain_matmul(queue, out, a, b, product, batches);
  // The bias goes in first, so that the product is still rounded once.
  if (product.residual && product.residual.data != out.data) convert(queue, out, product.residual);
  spread_bias(queue, out, product.bias, product.accumulate || product.residual);
  const MatmulOptions onto_bias{product.transpose_a, product.transpose_b, /*accumulate=*/true};
  if (!in_library(onto_bias)) plain_matmul(queue, out, a, b, onto_bias, batches);
}

bool CublasMatmul::attempt(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b,
                           const MatmulOptions& product, const Batches& batches) {
  const auto operand = [&](const Tensor& tensor, int64_t batch_stride) {
    if (batches.count == 1) batch_stride = 0;
    return Operand{tensor.type,   tensor.rows,  tensor.columns,
                   tensor.stride, batch_stride, alignment_of(tensor, batch_stride)};
  };
  Shape shape{{operand(out, batches.out), operand(a, batches.a), operand(b, batches.b)},
              static_cast<int32_t>(batches.count),
              product.transpose_a,
              product.transpose_b,
              static_cast<bool>(product.bias),
              choices_.tf32 && a.type == DType::fp32};
  // The library adds a matrix that is laid out like the output: the residual, or the output itself.
  const Tensor& added = product.residual ? product.residual : out;
  shape.operands[0].alignment = std::min(shape.operands[0].alignment, alignment_of(added));
  auto found = descriptors_.find(shape);
  if (found == descriptors_.end()) {
    if (descriptors_.size() == most_descriptors) descriptors_.clear();
    found = descriptors_.emplace(shape, describe(shape, product.bias.data)).first;
  }
  Descriptors& descriptors = found->second;

  if (product.bias) set(descriptors.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  const float kept = product.accumulate || product.residual ? 1 : 0;
  auto& [out_layout, a_layout, b_layout] = descriptors.layouts;
  for (; !descriptors.algorithms.empty(); descriptors.algorithms.erase(descriptors.algorithms.begin())) {
    const cublasStatus_t status =
        cublasLtMatmul(handle_.get(), &descriptors.operation, &product.scale, b.data, &b_layout, a.data, &a_layout,
                       &kept, added.data, &out_layout, out.data, &out_layout, descriptors.algorithms.data(),
                       queue.scratch.data, scratch_bytes, queue.stream);
    if (is_refusal(status)) continue;
    check_cublas(status, "a matrix multiplication");
    return true;
  }
  return false;
}

CublasMatmul::Descriptors CublasMatmul::describe(const Shape& shape, const void* bias) {
  if (!handle_) {
    cublasLtHandle_t handle = nullptr;
    check_cublas(cublasLtCreate(&handle), "starting up");
    handle_.reset(handle);
  }
  Descriptors descriptors{};
  check_cublas(cublasLtMatmulDescInit(&descriptors.operation,
                                      shape.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "describing a matrix multiplication");
  set<int32_t>(descriptors.operation, CUBLASLT_MATMUL_DESC_TRANSA, shape.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(descriptors.operation, CUBLASLT_MATMUL_DESC_TRANSB, shape.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (shape.bias) {
    set<uint32_t>(descriptors.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(descriptors.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  for (size_t index = 0; index < shape.operands.size(); ++index) {
    const Operand& operand = shape.operands[index];
    cublasLtMatrixLayoutOpaque_t& layout = descriptors.layouts[index];
    check_cublas(
        cublasLtMatrixLayoutInit(&layout, library_type(operand.type), operand.columns, operand.rows, operand.stride),
        "describing a matrix");
    set<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, shape.batches);
    set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride);
  }

  const auto& [out, a, b] = shape.operands;
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_cublas(cublasLtMatmulPreferenceInit(&preference), "stating a preference");
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_bytes);
  // Otherwise the parts of a split sum may be added in the output's type, where fp16 overflows.
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out.alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out.alignment);

  auto& [out_layout, a_layout, b_layout] = descriptors.layouts;
  std::array<cublasLtMatmulHeuristicResult_t, most_algorithms> offers{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), &descriptors.operation, &b_layout, &a_layout, &out_layout,
                                     &out_layout, &preference, most_algorithms, offers.data(), &found);
  if (is_refusal(status)) return descriptors;
  check_cublas(status, "choosing an algorithm");
  for (const cublasLtMatmulHeuristicResult_t& offer : std::span(offers).first(found)) {
    if (offer.state == CUBLAS_STATUS_SUCCESS) descriptors.algorithms.push_back(offer.algo);
  }
  return descriptors;
}

}  // namespace shardwise::cuda
