// Seeded random tokens, for benchmarks. Every sample has the full length, and nothing is read from a file.
#pragma once

#include "data/dataset.h"

namespace shardwise {

class RandomTokens final : public Dataset {
 public:
  struct Options {
    int64_t count = 0;
    int64_t length = 0;
    int64_t vocabulary = 0;
    uint64_t key = 0;
    bool has_answer = false;  // a span for question answering, in place of each token's successor
  };

  explicit RandomTokens(const Options& options) : options_(options) {}

  int64_t count() const override { return options_.count; }
  SampleShape shape(int64_t /*index*/) const override {
    return {options_.length, options_.has_answer ? 2 : options_.length};
  }
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return options_.length; }
  bool is_worth_showing() const override { return false; }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}

 private:
  Options options_;
};

}  // namespace shardwise
