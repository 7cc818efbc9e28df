// The ops that keep a bucket's gradient sum between backward passes and the update: in any tier, and in fp32 or bf16.
// Sums are always made in fp32, and rounded stochastically when they are stored.
#pragma once

#include <functional>
#include <string>

#include "offload/disk_staging.h"
#include "offload/tensor_runs.h"

namespace shardwise {

// A sum in fp32 on the device, on its way into the store.
struct ArrivingGradient {
  std::string name{};
  Region values{};
  Stream stream = Stream::compute;  // that has made it
  TensorRuns runs{};
  Counter draw{};  // each rounding of these elements within a step needs a number of its own
};

class GradientStore {
 public:
  // Slices of `slice` elements cross to the host.
  GradientStore(Plan& plan, DiskStaging& disk, int64_t slice);

  // Returns the gradient itself if it is in that space and type already.
  Region store(const ArrivingGradient& gradient, Space space, DType type);

  // stored += gradient, which it may change. on_sum gets each part of the new sum while that is still in fp32.
  void add(const Region& stored, const ArrivingGradient& gradient, const std::function<void(const Region&)>& on_sum);

  // Returns a stored sum in fp32 on the device.
  Region fetch(const std::string& name, const Region& stored);

 private:
  void round(const ArrivingGradient& gradient, const Region& to);
  void add_on_host(const Region& stored, const ArrivingGradient& gradient,
                   const std::function<void(const Region&)>& on_sum);

  Plan& plan_;
  DiskStaging& disk_;
  int64_t slice_;
  Staging leaving_;   // on the device
  Staging entering_;  // likewise
  Staging arriving_;  // on the host
};

}  // namespace shardwise
