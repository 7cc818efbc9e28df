#include "runtime/check/shape_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "runtime/check/kernel_harness.h"

namespace shardwise {
namespace {

struct ProductCheck {
  // out = a b. Returns the larger error of the two corners.
  double error_of(const Tensor& out, const Tensor& a, const Tensor& b, const Product& product) const {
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
      kernels.choose({});
    });
    return harness.error_between(found, expected);
  }

  KernelHarness& harness;
  KernelChoices choices;
};

}  // namespace

std::vector<Finding> check_model_products(Device& device, int64_t workspace_bytes, const Model& model, DType type,
                                          int64_t tokens, const KernelChoices& choices, int64_t most_bytes) {
  // By the rows and columns of each matrix: whether any of that shape is trained.
  std::map<std::array<int64_t, 2>, bool> shapes;
  for (const auto& unit : model.units) {
    if (unit->flops_per_token(Phase::forward, Recompute::none, 1) == 0) continue;  // it only looks rows up
    for (const int& index : unit->traits().parameters) {
      const Parameter& parameter = model.parameters[index];
      if (parameter.shape.size() != 2) continue;
      const int64_t multiple =
          &index == &unit->traits().parameters.back() ? unit->traits().last_parameter_rows_multiple : 1;
      shapes[{round_up(parameter.shape[0], multiple), parameter.shape[1]}] |= !parameter.frozen;
    }
  }

  std::vector<Finding> findings;
  for (const auto& [shape, is_trained] : shapes) {
    const auto [outputs, inputs] = shape;
    // A head too takes only so many tokens at a time.
    const int64_t rows = std::min(tokens, std::max<int64_t>(1024, (256 << 20) / std::max(outputs, inputs)));
    const int64_t bytes = (rows * (outputs + 2 * inputs) + outputs * inputs) * size_of(type) +
                          (is_trained ? outputs * inputs * size_of(DType::fp32) : 0);
    if (workspace_bytes + bytes > most_bytes) continue;

    KernelHarness harness(device, workspace_bytes);
    const ProductCheck check{harness, choices};
    const auto add = [&](const char* what, const Tensor& out, const Tensor& a, const Tensor& b,
                         const Product& product) {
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

}  // namespace shardwise
