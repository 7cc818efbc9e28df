// The lines that only nvcc can compile: a launch, shared memory, and PTX. The emulator has its own copy of this file,
// and compiles all the others as they are.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace shardwise::cuda {

template <class... Parameters>
void start_kernel(const char* /*name*/, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                  cudaStream_t stream, const std::type_identity_t<Parameters>&... arguments) {
  kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
}

// A block's shared memory, as the type that its launch was sized by.
template <class Shared>
__device__ Shared& shared_memory() {
  extern __shared__ uint4 shared_words[];
  return *reinterpret_cast<Shared*>(shared_words);
}

// Turing (sm_75) has no asynchronous copies, no bf16 on its tensor cores, and an mma of half the depth.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool is_turing = true;
#else
constexpr bool is_turing = false;
#endif

template <class Element>
constexpr bool has_tensor_cores = !is_turing || std::is_same_v<Element, __half>;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes to shared memory. With `present` false it reads nothing, and writes zeros.
__device__ inline void copy_async(void* to, const void* from, bool present) {
  if constexpr (is_turing) {
    *static_cast<uint4*>(to) = present ? __ldg(static_cast<const uint4*>(from)) : uint4{};
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
  }
}

// Waits for this thread's copies. The other threads see them after a barrier.
__device__ inline void await_copies() {
  if constexpr (!is_turing) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8j + r names row r of matrix j.
template <bool transposed>
__device__ void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// On Turing, ptxas pulls the two halves of each mma far apart, and spills for the factors that it holds in between.
// It moves no load across this.
__device__ inline void limit_lookahead() {
  if constexpr (is_turing) __syncwarp();
}

// c[16, 8] += a[16, 16] b[16, 8] on the tensor cores, each spread over the warp.
template <class Element>
__device__ void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (!has_tensor_cores<Element>) {
    __trap();
  } else if constexpr (is_turing) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
  } else if constexpr (std::is_same_v<Element, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace shardwise::cuda
