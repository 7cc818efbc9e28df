// Seeded random tokens, for benchmarks. Every sample has the full length, and nothing is read from a file.
#pragma once

#include "data/dataset.h"
#include "data/rows/formats.h"

namespace shardwise {

class RandomTokens final : public Dataset {
 public:
  struct Options {
    int64_t count = 0;
    int64_t length = 0;
    int64_t vocabulary = 0;
    uint64_t key = 0;
    bool has_answer = false;         // a span for question answering, in place of each token's successor
    RowTask task = RowTask::tokens;  // A pair is two rows of that length, and every label is 0.
    bool has_types = false;
  };

  explicit RandomTokens(const Options& options) : options_(options) {}

  int64_t count() const override { return options_.count; }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return rows() * options_.length; }
  int64_t longest_row() const override { return options_.length; }
  RowLengths lengths() const override;
  bool is_worth_showing() const override { return false; }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}

 private:
  int64_t rows() const { return options_.task == RowTask::dpo || options_.task == RowTask::reward ? 2 : 1; }

  Options options_;
};

}  // namespace shardwise
