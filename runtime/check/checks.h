// The cases that check_kernels() runs on both sides.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "runtime/check/kernel_harness.h"

namespace shardwise {

// Shapes leave part of a warp, a tile and a vector over.
constexpr int64_t checked_tokens = 75;
constexpr std::array<int32_t, 3> checked_rows{0, 6, checked_tokens};

using Results = std::vector<std::vector<double>>;

struct Check {
  std::string name;
  double roundings;  // the limit, in tolerances of the type: each side may be off by one for each time it rounds
  std::function<Results(KernelHarness&, DType)> run;
};

inline Results results(KernelHarness& harness, std::initializer_list<Tensor> tensors) {
  Results all;
  for (const Tensor& tensor : tensors) all.push_back(harness.values(tensor));
  return all;
}

std::vector<Check> expert_checks();
std::vector<Check> delta_net_checks(int64_t head_size);

}  // namespace shardwise
