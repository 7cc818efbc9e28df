#include "runtime/check/shape_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/check/kernel_harness.h"
#include "runtime/objective.h"

namespace shardwise {
namespace {

struct ProductCheck {
  // out = a b. Returns the larger error of the two corners.
  double error_of(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) const {
    const int64_t rows = std::min<int64_t>(out.rows, 16);
    const int64_t columns = std::min<int64_t>(out.columns, 16);
    const Tensor found = harness.empty(out.type, 2 * rows, columns);
    const Tensor expected = harness.empty(out.type, 2 * rows, columns);
    harness.run([&](Kernels& kernels) {
      kernels.choose(choices);
      kernels.matmul(out, a, b, product);
      kernels.choose({.plain_matmul = true});
      for (const int64_t corner : {0, 1}) {
        const int64_t row = corner * (out.rows - rows);
        const int64_t column = corner * (out.columns - columns);
        kernels.convert(found.row_range(corner * rows, rows), out.row_range(row, rows).column_range(column, columns));
        kernels.matmul(expected.row_range(corner * rows, rows),
                       product.transpose_a ? a.column_range(row, rows) : a.row_range(row, rows),
                       product.transpose_b ? b.row_range(column, columns) : b.column_range(column, columns), product);
      }
    });
    return harness.error_between(found, expected);
  }

  KernelHarness& harness;
  KernelChoices choices;
};

double attention_error(KernelHarness& harness, DType type, const AttentionKind& kind,
                       std::span<const int32_t> offsets) {
  const int64_t count = offsets.back();
  const Attention attention{offsets,     kind.heads, 1 / std::sqrt(static_cast<float>(kind.head_size)), {}, kind.group,
                            kind.window, kind.causal};
  const Tensor qkv = harness.repeating(type, count, (kind.heads + 2 * attention.key_heads()) * kind.head_size);
  const Tensor out_gradient = harness.repeating(type, count, kind.heads * kind.head_size);
  const auto results_of = [&](AttentionKernel kernel) {
    const Tensor out = harness.empty(type, count, out_gradient.columns);
    const Tensor logsumexp = harness.empty(DType::fp32, count, attention.heads);
    const Tensor qkv_gradient = harness.empty(type, count, qkv.columns);
    harness.run([&](Kernels& kernels) {
      kernels.choose({.attention = kernel});
      kernels.attend(out, logsumexp, qkv, attention);
      kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, attention);
    });
    return std::array{out, logsumexp, qkv_gradient};
  };
  const std::array found = results_of(AttentionKernel::cudnn);
  const std::array expected = results_of(AttentionKernel::own);
  double error = 0;
  for (size_t index = 0; index < found.size(); ++index)
    error = std::max(error, harness.error_between(found.at(index), expected.at(index)));
  return error;
}

// The offsets of rows of up to `count` tokens in all. Each has `percent` of the length of the one before.
std::vector<int32_t> rows_within(int64_t count, int64_t longest, int64_t percent) {
  std::vector<int32_t> offsets{0};
  for (int64_t length = longest; length >= 1 && offsets.back() < count; length = length * percent / 100)
    offsets.push_back(static_cast<int32_t>(std::min(count, offsets.back() + length)));
  return offsets;
}

}  // namespace

std::vector<Finding> check_model_products(Device& device, int64_t workspace_bytes, const Model& model, DType type,
                                          int64_t tokens, const KernelChoices& choices, int64_t most_bytes) {
  // By the rows and columns of each matrix: whether any of that shape is trained.
  std::map<std::array<int64_t, 2>, bool> shapes;
  for (const auto& unit : model.units) {
    if (unit->flops_per_token(Phase::forward, Recompute::none, 1) == 0) continue;  // it only looks rows up
    for (size_t slot = 0; slot < unit->traits().parameters.size(); ++slot) {
      const Parameter& parameter = model.parameters[unit->traits().parameters[slot]];
      if (parameter.shape.size() != 2) continue;
      shapes[{rows_seen(model, *unit, slot), parameter.shape[1]}] |= !parameter.frozen;
    }
  }

  std::vector<Finding> findings;
  for (const auto& [shape, is_trained] : shapes) {
    const auto [outputs, inputs] = shape;
    // A head too takes only this many tokens at a time.
    const int64_t rows = std::min(tokens, std::max<int64_t>(1024, (256 << 20) / std::max(outputs, inputs)));
    const int64_t bytes = (rows * (outputs + 2 * inputs) + outputs * inputs) * size_of(type) +
                          (is_trained ? outputs * inputs * size_of(DType::fp32) : 0);
    if (workspace_bytes + bytes > most_bytes) continue;

    KernelHarness harness(device, workspace_bytes);
    const ProductCheck check{harness, choices};
    const auto add = [&](const char* what, const Tensor& out, const Tensor& a, const Tensor& b,
                         const MatmulOptions& product) {
      const int64_t depth = product.transpose_a ? a.rows : a.columns;
      // TF32 has fp16's mantissa, and both factors lose the rest.
      const double limit = choices.tf32 ? 4 * tolerance(DType::fp16) : 0;
      findings.push_back({fmt::format("{} of a {} x {} matrix, {} tokens", what, shape[0], shape[1], rows),
                          check.error_of(out, a, b, product), limit + 2 * gpu_product_tolerance(out.type, depth)});
    };
    const Tensor weight = harness.repeating(type, outputs, inputs);
    const Tensor in = harness.repeating(type, rows, inputs);
    const Tensor out = harness.repeating(type, rows, outputs);
    if (is_trained) add("gradient", harness.empty(DType::fp32, outputs, inputs), out, in, {.transpose_a = true});
    add("input gradient", harness.empty(type, rows, inputs), out, weight, {});
    add("output", out, in, weight, {.transpose_b = true});
  }
  return findings;
}

std::vector<Finding> check_cudnn_attention(Device& device, int64_t workspace_bytes, const Model& model,
                                           const KernelNeeds& needs, int64_t most_bytes) {
  std::vector<Finding> findings;
  for (const AttentionKind& kind : model.attention_kinds()) {
    const int64_t token_bytes = (6 * kind.heads + 6 * kind.heads / kind.group) * kind.head_size * size_of(needs.type);
    const int64_t tokens = std::clamp<int64_t>((most_bytes - workspace_bytes) / token_bytes, 1, needs.tokens);
    for (const bool is_ragged : {false, true}) {
      const std::vector<int32_t> offsets = is_ragged ? rows_within(tokens, divide_up(2 * needs.longest_row, 3), 30)
                                                     : rows_within(tokens, needs.longest_row, 100);
      KernelHarness harness(device, workspace_bytes);
      findings.push_back({fmt::format("cuDNN's attention with heads of {} and a window of {}, on {} rows of up to {}",
                                      kind.head_size, kind.window, offsets.size() - 1, offsets[1]),
                          attention_error(harness, needs.type, kind, offsets), 8 * tolerance(needs.type)});
    }
  }
  return findings;
}

}  // namespace shardwise
