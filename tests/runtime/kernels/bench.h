// Runs kernels through the Device interface alone, so that every back end takes the same tests.
// The expected values come from plain loops in double precision.
#pragma once

#include <vector>

#include "runtime/check/kernel_harness.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {

using Values = std::vector<double>;

inline DType any_float_type() {
  return GENERATE(from_range(has_bf16() ? std::vector{DType::fp32, DType::bf16, DType::fp16}
                                        : std::vector{DType::fp32, DType::fp16}));
}

struct OpenDevice {
  std::unique_ptr<Device> device;
};

class Bench : private OpenDevice, public KernelHarness {
 public:
  explicit Bench(int threads = 3)
      : OpenDevice{make_test_device(threads)},
        KernelHarness(
            *device, test_workspace_bytes({.longest_row = 512, .head_size = 256, .heads = 8, .tokens = 640, .group = 2},
                                          threads)) {}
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
