// Matrices as kernels see them: loaded and stored a pack of floats at a time, in 128-bit accesses wherever the pack
// is whole and aligned. Any other pack goes element by element, through the same arithmetic.
#pragma once

#include "runtime/cuda/kernels/threads.cuh"
#include "runtime/numerics/random.h"

namespace shardwise::cuda {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;

template <class Body>
void with_type(DType type, const Body& body) {
  with_float_type<Bf16, Fp16>(type, body);
}

__device__ inline float widened(float value) { return value; }
__device__ inline float widened(Bf16 value) { return __bfloat162float(value); }
__device__ inline float widened(Fp16 value) { return __half2float(value); }
__device__ inline void assign(float& to, float value) { to = value; }
__device__ inline void assign(Bf16& to, float value) { to = __float2bfloat16_rn(value); }
__device__ inline void assign(Fp16& to, float value) { to = __float2half_rn(value); }

// Two 16-bit elements in a register, the first in the low half.
template <class Element>
__device__ uint32_t paired(float first, float second) {
  const auto bits = [](auto pair) { return pair.x | static_cast<uint32_t>(pair.y) << 16; };
  if constexpr (std::is_same_v<Element, Fp16>) {
    return bits(static_cast<__half2_raw>(__floats2half2_rn(first, second)));
  } else {
    return bits(static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(first, second)));
  }
}

template <class Element>
__device__ void unpair(uint32_t bits, float& first, float& second) {
  if constexpr (std::is_same_v<Element, Fp16>) {
    first = __half2float(__half_raw{static_cast<uint16_t>(bits)});
    second = __half2float(__half_raw{static_cast<uint16_t>(bits >> 16)});
  } else {
    first = __uint_as_float(bits << 16);
    second = __uint_as_float(bits & 0xffff0000);
  }
}

struct Pack {
  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }

  float values[pack_size];
};

// body(i) for each element of a pack, unrolled, so that packs stay in registers.
template <int count = pack_size, class Body>
__device__ __forceinline__ void each(const Body& body) {
#pragma unroll
  for (int index = 0; index < count; ++index) body(index);
}

__device__ inline Pack& operator+=(Pack& sum, const Pack& term) {
  each([&](int i) { sum[i] += term[i]; });
  return sum;
}

template <class Element>
struct Matrix {
  Matrix() = default;
  Matrix(const Tensor& tensor)  // converts, so that a launch takes tensors
      : data(tensor.row<Element>()), rows(tensor.rows), columns(tensor.columns), stride(tensor.stride) {}

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ Element& operator()(int64_t row, int64_t column = 0) const { return data[row * stride + column]; }

  // Beyond the row's end stands `padding`.
  __device__ __forceinline__ Pack load(int64_t row, int64_t column, float padding = 0) const {
    const Element* from = &(*this)(row, column);
    Pack pack;
    if (!is_vector(from, column)) {
      each([&](int i) { pack[i] = column + i < columns ? widened(from[i]) : padding; });
    } else if constexpr (sizeof(Element) == 4) {
      const float4 low = reinterpret_cast<const float4*>(from)[0];
      const float4 high = reinterpret_cast<const float4*>(from)[1];
      pack = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      const uint4 bits = *reinterpret_cast<const uint4*>(from);
      unpair<Element>(bits.x, pack[0], pack[1]);
      unpair<Element>(bits.y, pack[2], pack[3]);
      unpair<Element>(bits.z, pack[4], pack[5]);
      unpair<Element>(bits.w, pack[6], pack[7]);
    }
    return pack;
  }

  __device__ __forceinline__ void store(int64_t row, int64_t column, const Pack& pack) const {
    Element* to = &(*this)(row, column);
    if (!is_vector(to, column)) {
      each([&](int i) {
        if (column + i < columns) assign(to[i], pack[i]);
      });
    } else if constexpr (sizeof(Element) == 4) {
      reinterpret_cast<float4*>(to)[0] = {pack[0], pack[1], pack[2], pack[3]};
      reinterpret_cast<float4*>(to)[1] = {pack[4], pack[5], pack[6], pack[7]};
    } else {
      *reinterpret_cast<uint4*>(to) = {paired<Element>(pack[0], pack[1]), paired<Element>(pack[2], pack[3]),
                                       paired<Element>(pack[4], pack[5]), paired<Element>(pack[6], pack[7])};
    }
  }

  __device__ Pack load(const Place& place) const { return load(place.row, place.column); }
  __device__ void store(const Place& place, const Pack& pack) const { store(place.row, place.column, pack); }

  __device__ bool is_vector(const Element* first, int64_t column) const {
    return column + pack_size <= columns && reinterpret_cast<uintptr_t>(first) % 16 == 0;
  }

  Element* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
};

// The dropout mask of random.h's dropout_keeps(), in fewer instructions.
struct Noise {
  Noise() = default;
  Noise(const Dropout& dropout)  // converts, like Matrix
      : keys(dropout.keys),
        site(dropout.site),
        threshold(std::min<int64_t>(int64_t{dropout_threshold(dropout.probability)} << 8, UINT32_MAX)),
        scale(1 / (1 - dropout.probability)),
        drops(dropout.probability > 0) {}

  __device__ explicit operator bool() const { return drops; }
  __device__ uint64_t key(int64_t token) const { return drops ? prepared(child_key(keys(token), site)) : 0; }
  __device__ uint64_t key(int64_t token, int64_t head) const {
    return drops ? prepared(child_key(child_key(keys(token), site), head)) : 0;
  }

  // Call the functions below only if there is dropout, with a key from key().
  __device__ bool keeps(uint64_t its_key, int64_t index) const {
    const auto multiply = [](uint32_t x) {
      x *= scramble_first;
      return (x ^ (x >> 13)) * scramble_second;
    };
    uint32_t x = static_cast<uint32_t>(index) + static_cast<uint32_t>(its_key);
    x = multiply(multiply(x ^ (x >> 16)) ^ static_cast<uint32_t>(its_key >> 32));
    return (x ^ (x >> 16)) >= threshold;
  }
  __device__ float apply(float value, uint64_t its_key, int64_t index) const {
    return keeps(its_key, index) ? value * scale : 0;
  }

  // One scramble() ends with x ^= x >> 16 and the next begins with it. The two cancel, except on the upper half of the
  // key, which is mixed in between them. So that half gets the step here, once.
  __device__ static uint64_t prepared(uint64_t key) { return key ^ (key >> 48 << 32); }

  Matrix<uint64_t> keys;
  uint32_t site = 0;
  uint32_t threshold = 0;
  float scale = 1;
  bool drops = false;
};

}  // namespace shardwise::cuda
