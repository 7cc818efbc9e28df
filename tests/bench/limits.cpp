// Usage: shardwise-limits WORK
// Repeats one kind of work on one thread until it is ended, and prints "step AMOUNT SECONDS" after each round.
// Amounts are FLOPs or bytes.
#include <fmt/format.h>
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "runtime/cpu/arithmetic.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/numerics/moment_codes.h"

namespace shardwise {
namespace {

constexpr int64_t peak_rounds = 5'000'000;
constexpr int peak_chains = 12;

// Independent chains of one instruction, enough of them to hide its latency. In assembly, so that none is optimised
// away, and so that this file needs no flag for the processor.
#define SHARDWISE_PEAK(instruction, vector)                                                                        \
  asm volatile("vzeroall\n" ::: SHARDWISE_VECTORS);                                                                \
  for (int64_t round = 0; round < peak_rounds; ++round) {                                                          \
    asm volatile(".irp chain,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction " %%" vector "15, %%" vector "15, %%" vector \
                 "\\chain\n.endr" ::                                                                               \
                     : SHARDWISE_VECTORS);                                                                         \
  }
#define SHARDWISE_VECTORS                                                                                             \
  "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", \
      "xmm14", "xmm15"

double multiply_adds(DType type) {
  int flops_each = 16;
  if (type == DType::bf16) {
    if (!instruction_set().bf16_matmul) throw std::runtime_error("this CPU has no bf16 instructions");
    flops_each = 64;
    SHARDWISE_PEAK("vdpbf16ps", "zmm")
  } else if (instruction_set().avx512) {
    flops_each = 32;
    SHARDWISE_PEAK("vfmadd231ps", "zmm")
  } else {
    SHARDWISE_PEAK("vfmadd231ps", "ymm")
  }
  return static_cast<double>(peak_rounds * peak_chains * flops_each);
}

// Four arrays, each as long as one of two ranks' shard of GPT-2 124M.
constexpr int64_t elements = 62'220'288;

double bytes_of(const Tensor& state, int rows) { return static_cast<double>(state.row_range(0, rows).bytes()); }

// Reads all four at once, and writes `written` of them back. With three, it moves what AdamW moves.
template <int written>
__attribute__((target("avx2"))) double stream(const Tensor& state) {
  const std::array rows{state.row<float>(0), state.row<float>(1), state.row<float>(2), state.row<float>(3)};
  __m256 total = _mm256_setzero_ps();
  for (int64_t i = 0; i < elements; i += 8) {
    __m256 all = _mm256_setzero_ps();
#pragma GCC unroll 4
    for (const float* row : rows) {
      __builtin_prefetch(row + i + 128);
      all = _mm256_or_ps(all, _mm256_load_ps(row + i));
    }
#pragma GCC unroll 4
    for (int row = 0; row < written; ++row) _mm256_store_ps(rows.at(row) + i, all);
    total = _mm256_or_ps(total, all);
  }
  _mm256_store_ps(rows[0], total);
  return bytes_of(state, 4 + written);
}

double copy(const Tensor& state) {
  std::memcpy(state.row(2), state.row(0), state.row_range(0, 2).bytes());
  return bytes_of(state, 4);
}

double adamw(Kernels& kernels, const Tensor& state) {
  const GradientVerdict result{.factor = 1};
  kernels.adamw(
      {state.row_range(0, 1), state.row_range(1, 1), state.row_range(2, 1), state.row_range(3, 1), {}, elements},
      {1e-4, 0.9, 0.999, 1e-8, 0.01}, &result);
  return bytes_of(state, 7);
}

// With bf16 weights and gradients. The arrays lie at the start of the rows.
double adamw_8bit(Kernels& kernels, const Tensor& state) {
  const auto array = [&](int row, DType type, int64_t count, int64_t skipped_bytes = 0) {
    return Tensor{state.row<std::byte>(row) + skipped_bytes, type, 1, count, count};
  };
  const int64_t blocks = elements / moment_block;
  const GradientVerdict result{.factor = 1};
  AdamSlice slice{array(0, DType::bf16, elements),
                  array(1, DType::byte, elements),
                  array(2, DType::byte, elements),
                  array(3, DType::bf16, elements),
                  {},
                  elements};
  slice.exp_avg_scales = array(1, DType::bf16, blocks, elements);
  slice.exp_avg_sq_scales = array(2, DType::bf16, blocks, elements);
  kernels.adamw(slice, {1e-4, 0.9, 0.999, 1e-8, 0.01}, &result);
  return static_cast<double>(10 * elements + 8 * blocks);
}

[[noreturn]] void repeat(const std::string& name) {
  const std::unique_ptr<Device> device = make_cpu_device(1);
  const int64_t stride = elements + 272;  // so that the rows do not compete for places in the cache
  const Arena arena = device->allocate(Space::device, name.starts_with("peak") ? 0 : 4 * stride * size_of(DType::fp32));
  const Tensor state{arena.memory.get(), DType::fp32, 4, elements, stride};
  std::fill_n(state.row<float>(), arena.bytes / size_of(DType::fp32), 0.5F);
  if (name == "adamw-8bit") {
    for (int row : {0, 3}) std::fill_n(state.row<uint16_t>(row), elements, uint16_t{0x3f00});  // 0.5
    for (int row : {1, 2}) std::fill_n(state.row<float>(row), elements, 0.0F);
  }
  const std::map<std::string, std::function<double(Kernels&)>> works{
      {"peak-fp32", [](Kernels&) { return multiply_adds(DType::fp32); }},
      {"peak-bf16", [](Kernels&) { return multiply_adds(DType::bf16); }},
      {"read", [&](Kernels&) { return stream<0>(state); }},
      {"update", [&](Kernels&) { return stream<3>(state); }},
      {"copy", [&](Kernels&) { return copy(state); }},
      {"adamw", [&](Kernels& kernels) { return adamw(kernels, state); }},
      {"adamw-8bit", [&](Kernels& kernels) { return adamw_8bit(kernels, state); }}};
  if (!works.contains(name))
    throw std::runtime_error("name one of peak-fp32, peak-bf16, read, update, copy, adamw and adamw-8bit");
  while (true) {
    device->launch(Stream::host, [&](Kernels& kernels) {
      const auto start = std::chrono::steady_clock::now();
      const double amount = works.at(name)(kernels);
      fmt::print("step {} {}\n", amount,
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      std::fflush(stdout);
    });
    device->synchronize();
  }
}

}  // namespace
}  // namespace shardwise

int main(int count, char** arguments) {
  try {
    shardwise::repeat(count == 2 ? arguments[1] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
  }
  return 1;
}
