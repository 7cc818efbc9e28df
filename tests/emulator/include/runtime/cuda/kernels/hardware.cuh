// Stands in for the file of this name in runtime/, and for nvcc's built-in names, when kernels are compiled as C++.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "emulator/grid.h"
#include "emulator/warp.h"

namespace shardwise::emulator {

// The sanitizer does not check the alignment of a plain struct's copy, so the vector types are replaced.
template <class Element>
struct Vector {
  Vector(Element first, Element second, Element third, Element fourth) : x(first), y(second), z(third), w(fourth) {}
  Vector(const Vector& other) { *this = other; }
  Vector& operator=(const Vector& other) {
    if (misaligned(this) || misaligned(&other)) kernel_fault("a misaligned address in a 128-bit access");
    x = other.x, y = other.y, z = other.z, w = other.w;
    return *this;
  }
  static bool misaligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 != 0 && !on_stack(address);
  }

  Element x, y, z, w;
};

}  // namespace shardwise::emulator

#define float4 shardwise::emulator::Vector<float>
#define uint4 shardwise::emulator::Vector<uint32_t>
#pragma GCC poison float2 int2 uint2 int4 double2

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __expf expf
inline float __fdividef(float x, float y) { return x / y; }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(M_PI * x));
  *cosine = static_cast<float>(std::cos(M_PI * x));
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
[[noreturn]] inline void __trap() { shardwise::emulator::kernel_fault("a thread traps"); }
inline void __syncthreads(int line = __builtin_LINE()) { shardwise::emulator::block_barrier(line); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return shardwise::emulator::ballot(mask, vote); }
template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
  using Bits = std::conditional_t<sizeof(Value) == 8, uint64_t, uint32_t>;
  return std::bit_cast<Value>(
      static_cast<Bits>(shardwise::emulator::shuffle_xor(mask, std::bit_cast<Bits>(value), distance)));
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace shardwise::cuda {

template <class... Parameters>
void start_kernel(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                  cudaStream_t stream, const std::type_identity_t<Parameters>&... arguments) {
  const auto thread = [=] { kernel(arguments...); };
  static_assert((std::is_trivially_copyable_v<Parameters> && ...) && sizeof(thread) <= 4096);
  emulator::run_grid({name, reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, stream,
                      [](const void* call) { (*static_cast<decltype(thread)*>(call))(); },
                      std::as_bytes(std::span(&thread, 1))});
}

template <class Shared>
Shared& shared_memory() {
  return *static_cast<Shared*>(emulator::shared_memory_base());
}

// One copy of the kernels serves every architecture, and the instructions check the emulated one as they run.
constexpr bool is_turing = false;
template <class Element>
constexpr bool has_tensor_cores = true;
inline void limit_lookahead() {}

inline void copy_async(void* to, const void* from, bool present) {
  emulator::start_async_copy(to, present ? from : nullptr);
}
inline void await_copies() { emulator::finish_async_copies(); }

template <bool transposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  emulator::load_matrices(to, row, transposed);
}

template <class Element>
void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::multiply_fragments(c, a, b0, b1, std::is_same_v<Element, __half>);
}

}  // namespace shardwise::cuda
