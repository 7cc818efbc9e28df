#include "runtime/numerics/elements.h"

#include <immintrin.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace shardwise {
namespace {

__attribute__((target("f16c"))) float from_fp16(uint16_t bits) { return _cvtsh_ss(bits); }
__attribute__((target("f16c"))) uint16_t to_fp16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace

std::string_view name_of(DType type) {
  constexpr std::array names{"fp32", "bf16", "fp16", "int32", "uint64", "byte"};
  return names.at(static_cast<size_t>(type));
}

DType type_named(std::string_view name) {
  for (const DType type : {DType::bf16, DType::fp16}) {
    if (name == name_of(type)) return type;
  }
  return DType::fp32;
}

void widen(std::span<float> to, const std::byte* from, DType type) {
  if (type == DType::fp32) {
    std::memcpy(to.data(), from, to.size_bytes());
    return;
  }
  if (type == DType::byte) {
    for (size_t i = 0; i < to.size(); ++i) to[i] = std::to_integer<uint8_t>(from[i]);
    return;
  }
  for (size_t i = 0; i < to.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, from + 2 * i, 2);
    to[i] = type == DType::bf16 ? from_bf16(bits) : from_fp16(bits);
  }
}

void narrow(std::byte* to, DType type, std::span<const float> from) {
  if (type == DType::fp32) {
    std::memcpy(to, from.data(), from.size_bytes());
    return;
  }
  if (type == DType::byte) {
    for (size_t i = 0; i < from.size(); ++i)
      to[i] = static_cast<std::byte>(from[i] >= 0 && from[i] < 256 ? static_cast<int>(from[i]) : 0);
    return;
  }
  for (size_t i = 0; i < from.size(); ++i) {
    const uint16_t bits = type == DType::bf16 ? to_bf16(from[i]) : to_fp16(from[i]);
    std::memcpy(to + 2 * i, &bits, 2);
  }
}

}  // namespace shardwise
