// What the runtime needs of element types beyond their size: names, dispatch, conversions and alignment.
#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "runtime/tensor.h"

namespace shardwise {

std::string_view name_of(DType type);
// For "fp32", "bf16" or "fp16".
DType type_named(std::string_view name);

// body(Element{}), for a floating-point type. Each back end has its own 16-bit elements.
template <class Bf16, class Fp16, class Body>
void with_float_type(DType type, const Body& body) {
  switch (type) {
    case DType::fp32: return body(float{});
    case DType::bf16: return body(Bf16{});
    case DType::fp16: return body(Fp16{});
    default: throw std::logic_error("a kernel needs a floating-point tensor");
  }
}

// Plain conversions on the host, for files. Both round to nearest, ties to even. A byte is a whole number from 0 to
// 255.
void widen(std::span<float> to, const std::byte* from, DType type);
void narrow(std::byte* to, DType type, std::span<const float> from);

// Buffers and the tensors carved from them start at multiples of this.
constexpr int64_t alignment_bytes = 256;

}  // namespace shardwise
