// Every kernel of a step must have work for all threads of a large host. The shapes are those of SmolLM2-135M, the
// narrowest model of the benchmarks.
#include <array>
#include <deque>
#include <functional>
#include <vector>

#include "runtime/cpu/cpu_kernels.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/numerics/exact_sum.h"
#include "support/catch.h"

namespace shardwise {
namespace {

class LargeHost {
 public:
  static constexpr int threads = 32;
  static constexpr int64_t width = 576;
  static constexpr int64_t inner_width = 1536;
  static constexpr int64_t qkv_width = 960;
  static constexpr int64_t vocabulary = 49152;

  LargeHost() {
    prepare_kernel_thread();
    kernels = make_cpu_kernels(threads, counts_);
    const KernelNeeds needs{.longest_row = 1024, .head_size = 64, .heads = 9, .group = 3};
    kernels->use_workspace(zeros(1, cpu_workspace_bytes(needs, threads), DType::byte));
  }

  Tensor zeros(int64_t rows, int64_t columns, DType type = DType::fp32) {
    return Tensor::dense(memory_.emplace_back(rows * columns * size_of(type)).data(), type, rows, columns);
  }

  int64_t tasks_of(const std::function<void()>& kernel) {
    counts_.tasks = 0;
    kernel();
    return counts_.tasks;
  }

  // The fewest tasks of a linear layer's three products.
  int64_t tasks_of_linear(int64_t tokens, int64_t inputs, int64_t outputs) {
    const Tensor x = zeros(tokens, inputs);
    const Tensor y = zeros(tokens, outputs);
    const Tensor weight = zeros(outputs, inputs);
    return std::min({tasks_of([&] { kernels->matmul(y, x, weight, {.transpose_b = true}); }),
                     tasks_of([&] { kernels->matmul(x, y, weight, {}); }),
                     tasks_of([&] { kernels->matmul(weight, y, x, {.transpose_a = true}); })});
  }

 private:
  KernelCounts counts_;
  std::deque<std::vector<std::byte>> memory_;

 public:
  std::unique_ptr<Kernels> kernels;
};

}  // namespace

TEST_CASE_METHOD(LargeHost, "products have tasks for 32 threads, with one short row too") {
  const int64_t tokens = GENERATE(120, 1024);
  CAPTURE(tokens);
  CHECK(tasks_of_linear(tokens, width, qkv_width) >= threads);
  CHECK(tasks_of_linear(tokens, width, width) >= threads);
  CHECK(tasks_of_linear(tokens, inner_width, width) >= threads);
}

TEST_CASE_METHOD(LargeHost, "the head has tasks for 32 threads with the targets of one short row") {
  constexpr int64_t targets = 54;
  CHECK(tasks_of_linear(targets, width, vocabulary) >= threads);
  const Tensor logits = zeros(targets, vocabulary);
  CHECK(tasks_of([&] {
          kernels->cross_entropy(zeros(targets, 1), logits, logits, zeros(targets, 1, DType::int32), 1);
        }) >= threads);
}

TEST_CASE_METHOD(LargeHost, "LoRA's thin products have tasks for 32 threads") {
  // A gradient of 16 x 576 is only 24 patches of AVX-512, and no sum is split.
  CHECK(tasks_of_linear(1024, width, 16) >= 24);
  CHECK(tasks_of_linear(1024, inner_width, 16) >= threads);
  CHECK(tasks_of_linear(1024, 16, width) >= threads);
}

TEST_CASE_METHOD(LargeHost, "attention has tasks for 32 threads with one row") {
  const std::array offsets{0, GENERATE(120, 1024)};
  const Attention attention{.row_offsets = offsets, .heads = 9, .group = 3};
  const Tensor qkv = zeros(offsets[1], qkv_width);
  const Tensor out = zeros(qkv.rows, width);
  const Tensor logsumexp = zeros(qkv.rows, attention.heads);
  CHECK(tasks_of([&] { kernels->attend(out, logsumexp, qkv, attention); }) >= threads);
  CHECK(tasks_of([&] { kernels->attend_backward(zeros(qkv.rows, qkv_width), out, out, logsumexp, qkv, attention); }) >=
        threads);
}

TEST_CASE_METHOD(LargeHost, "the kernels that memory bounds have tasks for 32 threads") {
  constexpr int64_t tokens = 1024;
  const Tensor x = zeros(tokens, width);
  const Tensor y = zeros(tokens, width);
  const Tensor gated = zeros(tokens, 2 * width);
  const Tensor statistics = zeros(tokens, 2);
  const Tensor ids = zeros(tokens, 1, DType::int32);
  const Norm norm{.weight = zeros(1, width)};
  const std::array<float, 32> frequencies{};
  const auto matrix = [&] { return zeros(1, width * width); };
  ExactSum squares{};
  const GradientVerdict result{};
  const std::vector<std::function<void()>> launches{
      [&] { kernels->embed(y, x, ids, false); },
      [&] { kernels->embed_backward(x, ids, y); },
      [&] { kernels->layer_norm(y, statistics, x, norm, 1); },
      [&] { kernels->layer_norm_backward(y, {}, y, x, statistics, norm.weight, {}); },
      [&] { kernels->layer_norm_backward({}, {.weight = zeros(1, width)}, y, x, statistics, norm.weight, {}); },
      [&] { kernels->rotate(y, x, {.positions = ids, .frequencies = frequencies}, false); },
      [&] { kernels->activate(y, x, Activation::gelu_tanh); },
      [&] { kernels->activate_backward(y, x, Activation::gelu_tanh); },
      [&] { kernels->gate(y, gated, Activation::silu); },
      [&] { kernels->gate_backward(zeros(tokens, gated.columns), y, gated, Activation::silu); },
      [&] { kernels->dropout_add(y, x, x, {}); },
      [&] { kernels->add_column_sums(zeros(1, width), x); },
      [&] { kernels->zero(matrix()); },
      [&] { kernels->copy(matrix(), matrix()); },
      [&] { kernels->convert(zeros(1, width * width, DType::bf16), matrix()); },
      [&] { kernels->sum_parts(matrix(), zeros(2, width * width), matrix(), 0, false); },
      [&] { kernels->add_squares(&squares, matrix()); },
      [&] { kernels->adamw({matrix(), matrix(), matrix(), matrix()}, {.epsilon = 1}, &result); }};
  for (size_t index = 0; index < launches.size(); ++index) {
    CAPTURE(index);
    CHECK(tasks_of(launches[index]) >= threads);
  }
}

}  // namespace shardwise
