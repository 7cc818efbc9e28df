// Element types, views of matrices, and the carving of a buffer into them. A Tensor owns nothing.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwise {

enum class DType : uint8_t { fp32, bf16, fp16, int32, uint64, byte };

constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::uint64: return 8;
    case DType::fp32:
    case DType::int32: return 4;
    case DType::bf16:
    case DType::fp16: return 2;
    case DType::byte: break;
  }
  return 1;
}

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

// Row-major, with `stride` elements from one row to the next. A flat array is one row.
struct Tensor {
  std::byte* data = nullptr;
  DType type = DType::fp32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  static Tensor dense(void* data, DType type, int64_t rows, int64_t columns) {
    return {static_cast<std::byte*>(data), type, rows, columns, columns};
  }

  // False for an optional argument that was left out.
  explicit operator bool() const { return data != nullptr; }
  int64_t elements() const { return rows * columns; }
  int64_t bytes() const { return elements() * size_of(type); }

  template <class Element = std::byte>
  Element* row(int64_t index = 0) const {
    return reinterpret_cast<Element*>(data + index * stride * size_of(type));
  }
  Tensor row_range(int64_t first, int64_t count) const { return {row(first), type, count, columns, stride}; }
  Tensor column_range(int64_t first, int64_t count) const {
    return {data + first * size_of(type), type, rows, count, stride};
  }
  // The first rows x columns elements of a dense tensor, in another shape.
  Tensor reshaped(int64_t new_rows, int64_t new_columns) const { return dense(data, type, new_rows, new_columns); }
  // The same shape in a type that is no wider. Each row starts where it does here.
  Tensor narrowed(DType to) const { return {data, to, rows, columns, stride * size_of(type) / size_of(to)}; }
};

// Hands out aligned tensors from a buffer, one after another. Without a buffer it only adds up their sizes,
// so the code that uses a buffer is also the code that sizes it.
class Carver {
 public:
  Carver() = default;
  explicit Carver(const Tensor& buffer) : base_(buffer.data), capacity_(buffer.bytes()) {}

  Tensor take(DType type, int64_t rows, int64_t columns);
  int64_t used() const { return used_; }

 private:
  std::byte* base_ = nullptr;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
};

}  // namespace shardwise
