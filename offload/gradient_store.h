// The ops that store a bucket's accumulated gradient until the update: on the device, the host or the disk, in fp32 or
// bf16. Gradients are always added in fp32. A sum that is stored in bf16 is rounded stochastically.
#pragma once

#include <functional>
#include <string>

#include "offload/disk_staging.h"
#include "offload/tensor_runs.h"

namespace shardwise {

// A gradient in fp32 on the device, which is about to be stored.
struct ArrivingGradient {
  std::string name{};
  Region values{};
  Stream stream = Stream::compute;  // the stream that computed it
  TensorRuns runs{};
  Counter draw{};  // selects the random numbers. Each rounding of these elements in a step needs its own.
};

class GradientStore {
 public:
  // Gradients are copied to and from the host `slice` elements at a time.
  GradientStore(Plan& plan, DiskStaging& disk, int64_t slice);

  // Returns a copy in `space` and `type`, or the gradient itself if no copy is needed.
  Region store(const ArrivingGradient& gradient, Space space, DType type);

  // stored += gradient. It may overwrite `gradient`. on_sum gets each slice of the new sum before it is rounded.
  void add(const Region& stored, const ArrivingGradient& gradient, const std::function<void(const Region&)>& on_sum);

  // Brings a stored gradient back to the device, in fp32.
  Region fetch(const std::string& name, const Region& stored);

 private:
  void round(const ArrivingGradient& gradient, const Region& to);
  void add_on_host(const Region& stored, const ArrivingGradient& gradient,
                   const std::function<void(const Region&)>& on_sum);

  Plan& plan_;
  DiskStaging& disk_;
  int64_t slice_;
  Staging leaving_;   // on the device: rounded slices on their way to the host
  Staging entering_;  // on the device: bf16 slices that have come back from the host
  Staging arriving_;  // on the host: fp32 slices that will be added to a stored gradient
};

}  // namespace shardwise
