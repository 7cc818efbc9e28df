// Runs kernels through the Device interface alone, so that every back end takes the same tests.
// The expected values come from plain loops in double precision.
#pragma once

#include <cpuid.h>

#include <vector>

#include "runtime/check/kernel_harness.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {

using Values = std::vector<double>;

inline DType any_float_type() {
  return GENERATE(from_range(has_bf16() ? std::vector{DType::fp32, DType::bf16, DType::fp16}
                                        : std::vector{DType::fp32, DType::fp16}));
}

// This CPU, and each lesser one that it can stand for. oneDNN takes AMX's place with the instructions that there are.
inline std::vector<InstructionSet> lesser_cpus() {
  const InstructionSet own = instruction_set();
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]);
  std::vector<InstructionSet> all{{}};
  if ((leaf[0] & bit_AVXVNNI) != 0) all.push_back({.vnni = true});
  if (own.avx512) all.push_back({.avx512 = true});
  if (own.avx512 && own.vnni) all.push_back({.avx512 = true, .vnni = true, .bf16_matmul = own.bf16_matmul});
  if (own.bf16_matmul) all.push_back({.avx512 = true, .vnni = true, .bf16_matmul = true, .amx = true});
  return all;
}

struct OpenDevice {
  std::unique_ptr<Device> device;
};

class Bench : private OpenDevice, public KernelHarness {
 public:
  static constexpr KernelNeeds needs{.longest_row = 512, .head_size = 256, .heads = 8, .tokens = 640, .group = 2};

  explicit Bench(int threads = 3)
      : OpenDevice{make_test_device(threads)}, KernelHarness(*device, test_workspace_bytes(needs, threads)) {}
  // On the CPU, whichever back end is under test.
  explicit Bench(const InstructionSet& instructions, int threads = 3)
      : OpenDevice{make_cpu_device(threads, instructions)},
        KernelHarness(*device, cpu_workspace_bytes(needs, threads)) {}
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): a failed copy should end the test
  ~Bench() { CHECK((std::uncaught_exceptions() > 0 || guards_are_intact())); }

  void check(const Tensor& tensor, const Values& expected, double relative_tolerance) {
    CHECK(scaled_error(values(tensor), expected) <= relative_tolerance);
  }
  void check(const Tensor& tensor, const Values& expected) { check(tensor, expected, tolerance(tensor.type)); }
};

}  // namespace shardwise
