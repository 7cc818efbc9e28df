// The learning rate and the weight decay of each tensor, and the stretches of a slice that share them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/kernels.h"

namespace shardwise {

struct ParameterGroups {
  struct Values {
    double lr_factor = 1;
    std::optional<double> weight_decay{};

    bool operator==(const Values&) const = default;
  };

  double weight_decay = 0;  // of matrices and tables, unless they have their own
  std::map<std::string, Values> by_tensor{};
};

// The elements of a slice that lie in one of the tensors that files hold, with any padding after it.
struct Segment {
  // An absent tensor stays absent.
  Tensor in(const Tensor& whole, int64_t block = 1) const {
    return whole ? whole.column_range(offset / block, count / block) : whole;
  }

  int64_t offset = 0;
  int64_t count = 0;
  double rate = 0;
  double weight_decay = 0;
  RoundingNoise noise{};
  int64_t rows = 1;  // of its matrix
  int64_t columns = 1;
};

// Parts of a fused parameter that have the same values are one segment, unless each matrix must be `apart`.
std::vector<Segment> segments_of(const UpdateSlice& slice, const FusedUpdate& fused, const ParameterGroups& groups,
                                 bool apart = false);
// For state that is not rounded: joins neighbours that have the same rate and decay, to save launches.
std::vector<Segment> joined(const std::vector<Segment>& segments);

inline Kernels& kernels_of(const FusedUpdate& fused) { return static_cast<Kernels&>(fused.kernels); }

}  // namespace shardwise
