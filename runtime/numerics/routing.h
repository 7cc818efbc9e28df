// What a router computes for one token or one expert. Everything is constexpr so that GPU kernels may call it.
#pragma once

#include <bit>
#include <cstdint>

namespace shardwise {

// A token takes the experts with the largest keys. No two keys are equal, whatever the probabilities are.
constexpr uint64_t route_key(float probability, int32_t expert) {
  return uint64_t{std::bit_cast<uint32_t>(probability)} << 32 | static_cast<uint32_t>(INT32_MAX - expert);
}
constexpr int32_t expert_in(uint64_t key) { return INT32_MAX - static_cast<int32_t>(key & UINT32_MAX); }
constexpr float probability_in(uint64_t key) { return std::bit_cast<float>(static_cast<uint32_t>(key >> 32)); }

// Turns the gradients of a token's shares into those of its chosen probabilities. The pointers are to its rows.
struct ChosenGradients {
  constexpr ChosenGradients(const float* probabilities, const int32_t* its_choices, const float* its_share_gradients,
                            int64_t its_count, bool normalized)
      : choices(its_choices), share_gradients(its_share_gradients), count(its_count) {
    float total = 0;
    for (int64_t j = 0; j < count; ++j) {
      total += probabilities[choices[j]];
      mean += probabilities[choices[j]] * share_gradients[j];
    }
    if (!normalized) return;
    shift = mean / total;
    factor = 1 / total;
    mean = 0;
  }

  constexpr float of(int64_t expert) const {
    float gradient = 0;
    for (int64_t j = 0; j < count; ++j) gradient += choices[j] == expert ? (share_gradients[j] - shift) * factor : 0;
    return gradient;
  }

  const int32_t* choices;
  const float* share_gradients;
  int64_t count;
  float mean = 0;  // of of(), weighted by the probabilities
  float shift = 0;
  float factor = 1;
};

// Adds one layer to an expert's two entries in RouteTally::totals. Returns the expert's part of the loss.
constexpr float add_to_balance(float& derivative, float& probabilities, bool is_first_layer, float choices,
                               float probability_sum, float experts, float routed_tokens) {
  derivative = (is_first_layer ? 0 : derivative) + experts * choices / (routed_tokens * routed_tokens);
  probabilities = (is_first_layer ? 0 : probabilities) + probability_sum;
  return derivative * probabilities;
}

}  // namespace shardwise
