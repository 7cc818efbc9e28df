// Tensors and kernels on a device outside any plan, for checking them. Every call waits for its work.
#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "runtime/device.h"

namespace shardwise {

// A RankTotals or a StepResult as it lies in memory for a model with one loss term.
template <class Start>
struct WithOneTerm : Start {
  ExactSum term{};
};

// The error that rounding to a type may cause, relative to the largest value.
constexpr double tolerance(DType type) {
  if (type == DType::fp32) return 4e-6;
  return type == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

// The same for a matrix multiplication on a GPU. Tensor cores add as few as four products at a time, and cut each sum
// off where others round it, so that the errors add up along the depth.
constexpr double gpu_product_tolerance(DType out, int64_t depth) {
  return tolerance(out) + static_cast<double>(depth) / 4 * 0x1p-24;
}

// The largest difference over the largest expected value. Infinite if either holds a NaN.
double scaled_error(std::span<const double> values, std::span<const double> expected);

// Two harnesses that get the same calls draw the same numbers.
class KernelHarness {
 public:
  KernelHarness(Device& device, int64_t workspace_bytes);

  void run(const std::function<void(Kernels&)>& work, Stream stream = Stream::compute);

  // The tensor is full of NaN, and more NaN follows it to show a write past its end.
  Tensor empty(DType type, int64_t rows, int64_t columns);
  Tensor filled(DType type, int64_t rows, const std::vector<float>& values);
  Tensor random(DType type, int64_t rows, int64_t columns, float deviation = 1, float mean = 0);
  // For a large tensor. It is put together on the device, from a few random rows.
  Tensor repeating(DType type, int64_t rows, int64_t columns);
  // Each token's place in its row.
  Tensor positions(std::span<const int32_t> row_offsets);
  // Copies values to the device, as a tensor of one column.
  template <class Element>
  Tensor raw(DType type, const std::vector<Element>& elements) {
    const Tensor tensor = empty(type, std::ssize(elements) * static_cast<int64_t>(sizeof(Element)) / size_of(type), 1);
    upload(tensor, elements.data());
    return tensor;
  }

  template <class Element>
  std::vector<Element> download(const Tensor& dense) {
    std::vector<Element> elements(dense.bytes() / sizeof(Element));
    download(elements.data(), dense);
    return elements;
  }
  std::vector<double> values(const Tensor& dense);
  // scaled_error() of two dense tensors, of any size.
  double error_between(const Tensor& found, const Tensor& expected);
  bool guards_are_intact();

 private:
  void upload(const Tensor& dense, const void* elements);
  void download(void* elements, const Tensor& dense);
  Tensor staging(const Tensor& like);

  Device& device_;
  Arena workspace_;
  Arena staging_;
  std::vector<Arena> arenas_;
  std::mt19937 random_{7};
};

// A different dropout key for each token.
std::vector<uint64_t> noise_keys(int64_t count);

}  // namespace shardwise
