// Runs a language model a few tokens at a time, on the CPU and in one process, keeping each layer's state.
#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "runtime/model.h"
#include "runtime/weights.h"

namespace shardwise {

class Generator {
 public:
  Generator(const Model& model, const WeightSource& source, DType type, int64_t vocabulary, int threads);

  // Continues the text with `tokens`, and returns the logits of the token after them.
  std::vector<float> feed(std::span<const int32_t> tokens);
  // Forgets the text.
  void restart() {
    text_.clear();
    states_.assign(states_.size(), {});
  }

 private:
  const Model& model_;
  DType type_;
  int64_t vocabulary_;
  int threads_;
  std::unique_ptr<Device> device_;
  Arena memory_;
  std::vector<Tensor> weights_;
  std::vector<std::map<int, std::any>> states_;  // by unit, as Pass::generation_states
  std::vector<std::byte> workspace_;
  std::vector<int32_t> text_;  // all that has been fed
};

// They apply in this order, as in transformers.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;       // keeps this many of the likeliest tokens; 0 keeps all
  double top_p = 1;        // keeps the fewest of the likeliest that have this probability together
};

int32_t choose_token(std::span<const float> logits, const Sampling& sampling, std::mt19937_64& random);

}  // namespace shardwise
