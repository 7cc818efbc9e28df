// A run's samples in the order in which it trains on them, epoch after epoch.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/samples.h"

namespace shardwise {

// The sample at any position is found in constant time and memory, so no rank keeps a table or a position.
class SampleOrder final : public Samples {
 public:
  // With a seed, each epoch is a permutation of its own; without, the set's order.
  SampleOrder(const Samples& set, int64_t places, std::optional<uint64_t> seed)
      : set_(set), places_(places), seed_(seed) {}

  int64_t count() const override { return places_; }
  SampleShape shape(int64_t place) const override { return set_.shape(sample_at(place)); }
  void read(int64_t place, const NamedTensors& inputs) const override { set_.read(sample_at(place), inputs); }

  int64_t sample_at(int64_t place) const;

 private:
  const Samples& set_;
  int64_t places_;
  std::optional<uint64_t> seed_;
};

}  // namespace shardwise
