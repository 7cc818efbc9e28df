// What changes from one run of a step's plan to the next. Ops read it at launch, so the plan itself is fixed.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/deferred_failure.h"
#include "runtime/kernels.h"
#include "runtime/samples.h"

namespace shardwise {

// The samples of one micro-batch, which lie end to end. There may be none.
struct Rows {
  std::vector<int64_t> samples{};
  std::vector<int32_t> offsets{0};        // as MicroBatch::row_offsets
  std::vector<int32_t> sample_rows{0};    // as MicroBatch::sample_rows
  int64_t targets = 0;                    // summed over the samples' shapes
  std::vector<int32_t> masked_before{0};  // as MicroBatch::masked_before

  // These describe its PrefixTree. They are empty without one.
  std::vector<int32_t> nodes{};
  std::vector<int32_t> distinct_offsets{};
  std::vector<int32_t> repeats{};
  int64_t repeated_targets = 0;

  bool operator==(const Rows&) const = default;
  int64_t tokens() const { return offsets.back(); }
  int64_t distinct_tokens() const { return nodes.empty() ? tokens() : distinct_offsets.back(); }
  MicroBatchSize size() const {
    return {tokens(), std::ssize(offsets) - 1, nodes.empty() ? 0 : distinct_tokens(), masked_before.back(),
            repeated_targets};
  }
  // The tokens of a sample lie from sample_start(n) up to sample_start(n + 1).
  int32_t sample_start(size_t number) const { return offsets[sample_rows[number]]; }
};

// Gives this rank's RankTotals::request. It is called late in a step, from any thread.
using RequestSource = std::function<uint8_t()>;

struct StepArguments {
  const Samples* samples = nullptr;
  std::vector<Rows> micro_batches{};  // this rank's
  bool first_is_staged = false;       // The previous step has already read micro_batches[0].
  Rows read_ahead{};                  // the next step's first micro-batch, if it is known
  uint64_t noise_key = 0;
  uint64_t rounding_key = 0;            // of this step's stochastic rounding
  std::vector<float> term_gradients{};  // as TermSum::gradient. Empty in an evaluation
  GradientScaling scaling{};
  double learning_rate = 0;
  int64_t update = 1;              // as UpdateSlice::update
  PredictionSink on_prediction{};  // optional
  // Ops call the user's code through this: samples, units, the optimizer and the sink.
  std::shared_ptr<DeferredFailure> failure = std::make_shared<DeferredFailure>();
  RequestSource request{};  // optional
};

}  // namespace shardwise
