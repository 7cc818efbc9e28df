// Compares the weights that are being written with those that training began with.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/weights.h"

namespace shardwise {

class UpdateProbe {
 public:
  // `trained` are the tensors that will be observed. Training began with `start`, rounded to `master_type`.
  UpdateProbe(const std::vector<Parameter>& trained, TensorSources start, DType master_type);

  // It reads the starting weights only up to the first change, and from then on for a stretch of each tensor.
  void observe(const std::string& tensor, int64_t first, std::span<const float> values);
  // Observes that stretch of each tensor.
  void sample(const TensorSources& end);

  // It is also true if the starting weights can no longer be read.
  bool saw_change() const { return saw_change_; }
  // A sentence on what a 16-bit type loses of the update: for weights that were `written` in one, or else for the type
  // of their `source`. It is empty where there is nothing to lose. `option` is what chooses the type.
  std::string describe_rounding(DType written, DType source, std::string_view option) const;

 private:
  struct Stretch {
    int64_t first;
    int64_t end;
    double weight;  // the tensor's elements for each of the stretch's
  };

  std::map<std::string, Stretch> stretches_;
  TensorSources start_;
  DType master_type_;
  bool saw_change_ = false;
  double update_squares_ = 0;
  std::map<DType, double> rounding_squares_{{DType::bf16, 0}, {DType::fp16, 0}};
};

}  // namespace shardwise
