// Usage: shardwise-kernel-rates
// Reads one request a line, repeats that kernel on one thread for SECONDS, and answers with its FLOP/s.
//   SECONDS TYPE product ROWS COLUMNS DEPTH TRANSPOSE_A TRANSPOSE_B
//   SECONDS TYPE forward|backward LENGTH HEADS KEY_HEADS HEAD_SIZE        for causal attention
// TYPE is fp32, tf32 or bf16.
#include <fmt/format.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "runtime/cpu/cpu_device.h"
#include "runtime/error.h"
#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

constexpr int64_t arena_bytes = 1 << 30;

struct Work {
  double flops;
  std::function<void()> run;
};

class Operands {
 public:
  Operands(const Tensor& memory, DType type) : memory_(memory), type_(type) {}

  Tensor noise(int64_t rows, int64_t columns) {
    const Tensor tensor = memory_.take(type_, rows, columns);
    std::vector<float> values(columns + rows);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    for (int64_t row = 0; row < rows; ++row) narrow(tensor.row(row), type_, std::span(values).subspan(row, columns));
    return tensor;
  }
  Tensor fp32(int64_t rows, int64_t columns) { return memory_.take(DType::fp32, rows, columns); }

 private:
  Carver memory_;
  DType type_;
  std::mt19937 random_{1};
};

Work product(Kernels& kernels, Operands& operands, std::istream& request) {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  MatmulOptions options;
  request >> rows >> columns >> depth >> options.transpose_a >> options.transpose_b;
  const Tensor a = options.transpose_a ? operands.noise(depth, rows) : operands.noise(rows, depth);
  const Tensor b = options.transpose_b ? operands.noise(columns, depth) : operands.noise(depth, columns);
  const Tensor out = operands.noise(rows, columns);
  return {2 * static_cast<double>(out.elements() * depth), [=, &kernels] { kernels.matmul(out, a, b, options); }};
}

// Forward counts two products over the causal half, and backward four.
Work attention(Kernels& kernels, Operands& operands, std::istream& request, bool backward) {
  int32_t length = 0;
  int64_t heads = 1;
  int64_t key_heads = 1;
  int64_t size = 0;
  request >> length >> heads >> key_heads >> size;
  const Tensor qkv = operands.noise(length, (heads + 2 * key_heads) * size);
  const Tensor qkv_gradient = operands.noise(length, qkv.columns);
  const Tensor out = operands.noise(length, heads * size);
  const Tensor out_gradient = operands.noise(length, out.columns);
  const Tensor logsumexp = operands.fp32(length, heads);
  const auto run = [=, &kernels](bool is_backward) {
    const std::array offsets{0, length};
    const Attention shape{.row_offsets = offsets, .heads = heads, .scale = 0.125F, .group = heads / key_heads};
    if (is_backward) return kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, shape);
    kernels.attend(out, logsumexp, qkv, shape);
  };
  run(false);
  return {(backward ? 4 : 2) * static_cast<double>(length * out.elements()), [=] { run(backward); }};
}

double rate_of(const Work& work, double least_seconds) {
  work.run();
  const auto start = std::chrono::steady_clock::now();
  for (int rounds = 1;; ++rounds) {
    work.run();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (seconds >= least_seconds) return rounds * work.flops / seconds;
  }
}

void serve(Kernels& kernels, const Tensor& memory) {
  const Tensor workspace = memory.column_range(0, arena_bytes / 8);
  kernels.use_workspace(workspace);
  double seconds = 0;
  std::string type;
  std::string kind;
  while (std::cin >> seconds >> type >> kind) {
    Operands operands(memory.column_range(workspace.columns, memory.columns - workspace.columns),
                      type == "bf16" ? DType::bf16 : DType::fp32);
    kernels.choose({.tf32 = type == "tf32"});
    const Work work = kind == "product" ? product(kernels, operands, std::cin)
                                        : attention(kernels, operands, std::cin, kind == "backward");
    expect(!std::cin.fail(), "a request is incomplete");
    fmt::print("{}\n", rate_of(work, seconds));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace shardwise

int main() {
  using namespace shardwise;
  try {
    const std::unique_ptr<Device> device = make_cpu_device(1);
    const Arena arena = device->allocate(Space::device, arena_bytes);
    device->launch(Stream::host, [&](Kernels& kernels) {
      serve(kernels, Tensor::dense(arena.memory.get(), DType::byte, 1, arena.bytes));
    });
    device->synchronize();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
