// Made-up samples for the commands that try the hardware out: each row counts upwards from its own number.
#pragma once

#include "runtime/samples.h"

namespace shardwise {

class CountingRows final : public Samples {
 public:
  // Rows have `variety` different lengths, up to `length`.
  CountingRows(int64_t count, int64_t length, int64_t variety, int64_t vocabulary)
      : count_(count), length_(length), variety_(variety), vocabulary_(vocabulary) {}

  int64_t count() const override { return count_; }
  SampleShape shape(int64_t index) const override { return {length_ - index % variety_, length_ - index % variety_}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    for (int64_t token = 0; token < shape(index).tokens; ++token) {
      *inputs["input_ids"].row<int32_t>(token) = static_cast<int32_t>((index + token) % vocabulary_);
      *inputs["targets"].row<int32_t>(token) = static_cast<int32_t>((index + token + 1) % vocabulary_);
    }
  }

 private:
  int64_t count_, length_, variety_, vocabulary_;
};

}  // namespace shardwise
