// The four calls of cuBLASLt that need a GPU. Descriptors are the real library's, which accepts nearly anything in
// them, so the rules are checked here.
#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "emulator/faults.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"
#include "emulator/tensor_cores.h"
#include "runtime/numerics/elements.h"
#include "runtime/tensor.h"

namespace shardwise::emulator {
namespace {

template <class Value, class Descriptor, class Attribute>
Value attribute(cublasStatus_t (*get)(Descriptor, Attribute, void*, size_t, size_t*), Descriptor descriptor,
                Attribute name) {
  Value value{};
  size_t written = 0;
  require(get(descriptor, name, static_cast<void*>(&value), sizeof(value), &written) == CUBLAS_STATUS_SUCCESS,
          "attribute {} of a cuBLASLt descriptor cannot be read", static_cast<int>(name));
  return value;
}

// Column-major.
struct Layout {
  explicit Layout(cublasLtMatrixLayout_t layout) {
    const auto get = cublasLtMatrixLayoutGetAttribute;
    const auto library_type = attribute<uint32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
    require(library_type == CUDA_R_32F || library_type == CUDA_R_16F || library_type == CUDA_R_16BF,
            "a matrix has a type that is not emulated");
    if (library_type != CUDA_R_32F) type = library_type == CUDA_R_16F ? DType::fp16 : DType::bf16;
    rows = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    columns = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_COLS);
    leading = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_LD);
    batches = attribute<int32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    batch_stride = attribute<int64_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    require(attribute<int32_t>(get, layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL,
            "a matrix is not column-major");
    require(rows > 0 && columns > 0 && rows <= INT32_MAX && columns <= INT32_MAX && batches > 0,
            "a matrix cannot be {} x {}, {} times", rows, columns, batches);
    require(leading >= rows, "a leading dimension of {} is less than its matrix's {} rows", leading, rows);
  }
  bool operator==(const Layout&) const = default;

  // A row for each column.
  Tensor matrix(const void* data, int64_t batch) const {
    auto* first = static_cast<std::byte*>(const_cast<void*>(data)) + batch * batch_stride * size_of(type);
    return {first, type, columns, rows, leading};
  }

  DType type = DType::fp32;
  int64_t rows, columns, leading, batches, batch_stride;
};

struct Problem {
  Problem(cublasLtMatmulDesc_t operation, const std::array<cublasLtMatrixLayout_t, 4>& layouts)
      : a(layouts[0]), b(layouts[1]), c(layouts[2]), d(layouts[3]) {
    const auto get = cublasLtMatmulDescGetAttribute;
    const auto compute_type = attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    tf32 = compute_type == CUBLAS_COMPUTE_32F_FAST_TF32;
    require(!tf32 || (a.type == DType::fp32 && capability() >= 80), "TF32 needs fp32 matrices and sm_80");
    require((tf32 || compute_type == CUBLAS_COMPUTE_32F) &&
                attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F,
            "a product is not computed and scaled in fp32");
    transpose_a = attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_TRANSA) != CUBLAS_OP_N;
    transpose_b = attribute<int32_t>(get, operation, CUBLASLT_MATMUL_DESC_TRANSB) != CUBLAS_OP_N;
    if (const auto epilogue = attribute<uint32_t>(get, operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
        epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
      require(epilogue == CUBLASLT_EPILOGUE_BIAS, "only the bias epilogue is emulated");
      bias = attribute<void*>(get, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
      require(bias != nullptr && reinterpret_cast<uintptr_t>(bias) % 16 == 0, "a bias is missing or misaligned");
    }
    depth = transpose_a ? a.rows : a.columns;
    require((transpose_a ? a.columns : a.rows) == d.rows && (transpose_b ? b.rows : b.columns) == d.columns &&
                (transpose_b ? b.columns : b.rows) == depth && c.rows == d.rows && c.columns == d.columns,
            "a matrix multiplication's shapes differ");
    require(a.type == b.type && c.type == d.type && (d.type == a.type || d.type == DType::fp32),
            "a matrix multiplication's types do not go together");
    require(a.batches == d.batches && b.batches == d.batches && c.batches == d.batches,
            "a matrix multiplication's batches differ");
  }

  // What an algorithm is valid for.
  uint64_t signature() const {
    uint64_t hash = (tf32 ? 8 : 0) + (transpose_a ? 4 : 0) + (transpose_b ? 2 : 0) + (bias != nullptr ? 1 : 0);
    for (const Layout* m : {&a, &b, &c, &d}) {
      for (const int64_t value : {static_cast<int64_t>(m->type), m->rows, m->columns, m->leading, m->batches}) {
        hash = hash * 1'000'003 + value;
      }
    }
    return hash;
  }

  Layout a, b, c, d;
  bool transpose_a, transpose_b, tf32;
  int64_t depth;
  void* bias = nullptr;
};

// How an algorithm's eight words are used.
constexpr int signature_word = 0;
constexpr int workspace_word = 1;
constexpr int first_alignment_word = 2;
constexpr int refused_word = 6;

void touch_rows(const Operation& operation, Use use, const Tensor& tensor) {
  count_bytes(tensor.bytes());
  const Tensor runs = tensor.stride == tensor.columns ? tensor.reshaped(1, tensor.elements()) : tensor;
  for (int64_t row = 0; row < runs.rows; ++row) {
    touch(operation, use, Kind::device, runs.row(row), runs.columns * size_of(runs.type));
  }
}

// Dense, and with `transpose` turned over.
std::vector<float> read(const Operation& operation, const Tensor& tensor, bool transpose) {
  touch_rows(operation, Use::read, tensor);
  std::vector<float> values(tensor.elements());
  std::vector<float> line(tensor.columns);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    widen(line, tensor.row(row), tensor.type);
    for (int64_t column = 0; column < tensor.columns; ++column) {
      values[transpose ? column * tensor.rows + row : row * tensor.columns + column] = line[column];
    }
  }
  return values;
}

int64_t terms_that_are_summed(int64_t depth) {
  if (has_defect("split")) return std::min<int64_t>(depth, 4096);
  return has_defect("shape") && depth == 300 ? depth - 1 : depth;
}

void multiply(const Operation& operation, const Problem& p, const std::array<const void*, 4>& data, int64_t batch,
              float alpha, float beta) {
  const int64_t m = p.d.rows;
  std::vector<float> a = read(operation, p.a.matrix(data[0], batch), p.transpose_a);
  std::vector<float> b = read(operation, p.b.matrix(data[1], batch), p.transpose_b);
  const auto cut_to_tf32 = [](float value) { return std::bit_cast<float>(std::bit_cast<uint32_t>(value) >> 13 << 13); };
  if (p.tf32) {
    for (std::vector<float>* factor : {&a, &b}) std::ranges::transform(*factor, factor->begin(), cut_to_tf32);
  }
  const int64_t depth = terms_that_are_summed(p.depth);
  const auto c = beta != 0 ? read(operation, p.c.matrix(data[2], batch), false) : std::vector<float>(m * p.d.columns);
  const auto bias =
      p.bias != nullptr ? read(operation, Tensor::dense(p.bias, p.d.type, 1, m), false) : std::vector<float>(m);
  const Tensor d = p.d.matrix(data[3], batch);
  touch_rows(operation, Use::write, d);
  const bool on_tensor_cores = p.tf32 || p.a.type != DType::fp32;
  const int64_t together = on_tensor_cores ? products_in_a_sum() : 1;
  std::vector<float> sums(m);
  std::vector<double> exact(m);
  for (int64_t j = 0; j < p.d.columns; ++j) {
    std::ranges::fill(sums, 0);
    std::ranges::fill(exact, 0);
    for (int64_t k = 0; k < depth; ++k) {
      const float factor = b[j * p.depth + k];
      if (!on_tensor_cores) {
        for (int64_t i = 0; i < m; ++i) sums[i] += a[k * m + i] * factor;
        continue;
      }
      for (int64_t i = 0; i < m; ++i) exact[i] += a[k * m + i] * factor;
      if ((k + 1) % together == 0 || k + 1 == depth) std::ranges::transform(exact, exact.begin(), cut_to_fp32);
    }
    if (on_tensor_cores) std::ranges::copy(exact, sums.begin());
    for (int64_t i = 0; i < m; ++i) sums[i] = alpha * sums[i] + beta * c[j * m + i] + bias[i];
    narrow(d.row(j), d.type, sums);
  }
}

cublasStatus_t status_of(bool succeeded) {
  if (!succeeded) std::fprintf(stderr, "%s\n", fault_message());  // a status cannot say it
  return succeeded ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace
}  // namespace shardwise::emulator

using namespace shardwise;
using namespace shardwise::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  static char dummy = 0;
  return status_of(attempt([&] { *handle = reinterpret_cast<cublasLtHandle_t>(&dummy); }));
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  bool supported = true;
  const bool succeeded = attempt([&] {
    require(handle != nullptr && wanted > 0, "a heuristic is asked without a handle, or for nothing");
    const Problem problem(operation, {a, b, c, d});
    const auto get = cublasLtMatmulPreferenceGetAttribute;
    require((attribute<uint32_t>(get, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) &
             ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "a product may add the parts of a split sum in its output's type");
    // The real library declines some fused products, in either of two ways.
    const int64_t oddity = problem.bias != nullptr ? problem.d.rows % 4 : 0;
    supported = oddity != 1 && (problem.a.type != DType::bf16 || capability() >= 80);
    // It has no algorithm at all for a few shapes.
    const bool has_none = problem.d.rows % 16 == 15 && problem.depth % 2 == 1;
    *found = supported && oddity != 3 && !has_none ? 1 : 0;
    if (*found == 0) return;
    results[0] = {.workspaceSize = std::min<size_t>(
                      256, attribute<uint64_t>(get, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES))};
    uint64_t* words = results[0].algo.data;
    words[signature_word] = problem.signature();
    words[workspace_word] = results[0].workspaceSize;
    words += first_alignment_word;
    for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      *words++ = attribute<uint32_t>(get, preference, name);
    }
    // It may also offer what the product itself refuses: here the first offer for some shapes, and all for a few.
    if (wanted > 1) results[(*found)++] = results[0];
    const bool refuses_all = oddity == 2 && problem.d.columns % 2 == 1;
    results[0].algo.data[refused_word] = refuses_all || problem.depth % 3 == 0 ? 1 : 0;
    if (wanted > 1) results[1].algo.data[refused_word] = refuses_all ? 1 : 0;
  });
  return succeeded && !supported ? CUBLAS_STATUS_NOT_SUPPORTED : status_of(succeeded);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  if (algorithm != nullptr && algorithm->data[refused_word] != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  return status_of(attempt([&] {
    const Problem problem(description, {a_layout, b_layout, c_layout, d_layout});
    require(algorithm != nullptr && algorithm->data[signature_word] == problem.signature(),
            "a product is given an algorithm that was chosen for another");
    require(c != d || problem.c == problem.d, "a product in place has two layouts");
    require(workspace_bytes >= algorithm->data[workspace_word] && reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
            "a matrix multiplication's workspace is too small or misaligned");
    const Operation operation = enqueue(stream, "a matrix multiplication");
    count_product(problem.d.rows, problem.d.columns, problem.depth);
    const DeviceAccess access;
    touch(operation, Use::write, Kind::device, workspace, workspace_bytes);
    std::fill_n(static_cast<std::byte*>(workspace), algorithm->data[workspace_word], std::byte{poison});
    const std::array<const void*, 4> data{a, b, c, d};
    const std::array layouts{&problem.a, &problem.b, &problem.c, &problem.d};
    for (int64_t batch = 0; batch < problem.d.batches; ++batch) {
      for (size_t index = 0; index < data.size(); ++index) {
        const auto address = reinterpret_cast<uintptr_t>(layouts[index]->matrix(data[index], batch).data);
        require(address % algorithm->data[first_alignment_word + index] == 0,
                "a matrix is misaligned for its algorithm");
      }
      multiply(operation, problem, data, batch,
               *static_cast<const float*>(alpha) * (has_defect("products") ? 1.001F : 1),
               *static_cast<const float*>(beta));
    }
  }));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
