// Where batches come from: numbered samples, each a few named tensors with one row per token.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/tensor.h"

namespace shardwise {

struct NamedTensors {
  std::vector<std::pair<std::string_view, Tensor>> tensors{};

  const Tensor& operator[](std::string_view name) const {
    for (const auto& [key, tensor] : tensors) {
      if (key == name) return tensor;
    }
    throw std::logic_error("the model has no input named \"" + std::string(name) + "\"");
  }
};

struct SampleShape {
  int64_t tokens = 0;
  int64_t targets = 0;  // what it adds to the divisor of the loss
  // The number of tokens whose target is no_target. If it is too low, a language head computes logits that it need not.
  int64_t masked = 0;
  // For a sample of several rows, such as a pair of answers: their lengths, which add up to `tokens`. The rows stay in
  // one micro-batch, and attention and positions start anew in each.
  std::vector<int64_t> row_lengths{};
};

// Both calls may be made from several threads at once.
class Samples {
 public:
  virtual ~Samples() = default;

  virtual int64_t count() const = 0;
  // Cheap: every rank asks this of a whole step, to know its count of targets.
  virtual SampleShape shape(int64_t index) const = 0;
  // Fills the model's inputs, which are on the host and have shape(index).tokens rows.
  virtual void read(int64_t index, const NamedTensors& inputs) const = 0;
};

// Gets what the last unit made of a sample in an evaluation: fp32 [tokens, its output_width], on the host. It is called
// on the rank that had the sample, from one thread at a time.
using PredictionSink = std::function<void(int64_t index, const Tensor& predictions)>;

}  // namespace shardwise
