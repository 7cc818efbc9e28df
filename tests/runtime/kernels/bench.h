// Runs kernels through the Device interface alone, so that every back end can take the same tests.
// The expected values come from plain loops in double precision.
#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "support/catch.h"

namespace shardwise {

using Values = std::vector<double>;

// What rounding to a type may cost, relative to the largest value.
inline double tolerance(DType type) {
  if (type == DType::fp32) return 4e-6;
  return type == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

inline DType any_float_type() { return GENERATE(DType::fp32, DType::bf16, DType::fp16); }

class Bench {
 public:
  explicit Bench(int threads = 3)
      : device_(make_cpu_device(threads)),
        workspace_(empty(DType::byte, 1, cpu_workspace_bytes({.longest_row = 512, .head_size = 64}, threads))) {}

  void run(const std::function<void(Kernels&)>& work) {
    device_->launch(Stream::compute, [&](Kernels& kernels) {
      kernels.use_workspace(workspace_);
      work(kernels);
    });
    device_->synchronize();
  }

  // Full of NaN, and followed by more of it, which the destructor expects to find unchanged.
  Tensor empty(DType type, int64_t rows, int64_t columns) {
    const int64_t bytes = rows * columns * size_of(type);
    const Arena& arena = arenas_.emplace_back(device_->allocate(Space::device, bytes + guard_bytes));
    upload(Tensor::dense(arena.memory.get(), DType::byte, 1, arena.bytes),
           std::vector<uint8_t>(arena.bytes, 0xff).data());
    return Tensor::dense(arena.memory.get(), type, rows, columns);
  }

  template <class Element>
  Tensor raw(DType type, const std::vector<Element>& elements) {
    const Tensor tensor = empty(type, std::ssize(elements) * static_cast<int64_t>(sizeof(Element)) / size_of(type), 1);
    upload(tensor, elements.data());
    return tensor;
  }

  Tensor filled(DType type, int64_t rows, const std::vector<float>& values) {
    std::vector<std::byte> bytes(values.size() * size_of(type));
    narrow(bytes.data(), type, values);
    return raw(type, bytes).reshaped(rows, std::ssize(values) / rows);
  }

  Tensor random(DType type, int64_t rows, int64_t columns, float deviation = 1, float mean = 0) {
    std::vector<float> values(rows * columns);
    std::normal_distribution<float> normal(mean, deviation);
    for (float& value : values) value = normal(random_);
    return filled(type, rows, values);
  }

  template <class Element>
  std::vector<Element> download(const Tensor& dense) {
    const Arena staging = device_->allocate(Space::host, dense.bytes());
    copy(Stream::to_host, Tensor::dense(staging.memory.get(), dense.type, dense.rows, dense.columns), dense);
    std::vector<Element> elements(dense.bytes() / sizeof(Element));
    std::memcpy(static_cast<void*>(elements.data()), staging.memory.get(), dense.bytes());
    return elements;
  }

  Values values(const Tensor& dense) {
    std::vector<float> wide(dense.elements());
    widen(wide, download<std::byte>(dense).data(), dense.type);
    return {wide.begin(), wide.end()};
  }

  void check(const Tensor& tensor, const Values& expected, double relative_tolerance) {
    const double scale = largest_difference(expected, Values(expected.size()));
    CHECK(largest_difference(values(tensor), expected) <= relative_tolerance * scale);
  }
  void check(const Tensor& tensor, const Values& expected) { check(tensor, expected, tolerance(tensor.type)); }

  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {  // NOLINT(bugprone-exception-escape): a failed copy should end the test
    bool guards_intact = true;
    for (const Arena& arena : arenas_) {
      const Tensor guard = Tensor::dense(arena.memory.get() + arena.bytes - guard_bytes, DType::byte, 1, guard_bytes);
      guards_intact = guards_intact && download<uint8_t>(guard) == std::vector<uint8_t>(guard_bytes, 0xff);
    }
    CHECK(guards_intact);
  }

 private:
  static constexpr int64_t guard_bytes = 256;

  void copy(Stream stream, const Tensor& to, const Tensor& from) {
    device_->launch(stream, [&](Kernels& kernels) { kernels.copy(to, from); });
    device_->synchronize();
  }
  void upload(const Tensor& dense, const void* elements) {
    const Arena staging = device_->allocate(Space::host, dense.bytes());
    std::memcpy(staging.memory.get(), elements, dense.bytes());
    copy(Stream::to_device, dense, Tensor::dense(staging.memory.get(), dense.type, dense.rows, dense.columns));
  }

  std::unique_ptr<Device> device_;
  std::vector<Arena> arenas_;
  Tensor workspace_;
  std::mt19937 random_{7};
};

// A different key for each token.
inline std::vector<uint64_t> noise_keys(int64_t tokens) {
  std::vector<uint64_t> keys(tokens);
  std::ranges::generate(keys, std::mt19937_64(3));
  return keys;
}

}  // namespace shardwise
