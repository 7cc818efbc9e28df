// What the heads with one score for each row share: each row's facts, and the way from scores to loss terms.
#pragma once

#include <vector>

#include "runtime/model.h"

namespace shardwise {

// This input has a row's first fact of SampleScores on the row's first token. NaN stands for a missing label.
constexpr const char* label_name = "label";

// The last two of a head's prepared tensors.
struct RowFacts {
  static void carve(std::vector<Tensor>& prepared, Carver& memory, const MicroBatchSize& size);
  explicit RowFacts(const MicroBatch& batch) : facts(batch.prepared.end()[-2]), rows(batch.prepared.back()) {}
  // On the host. A row that has a label counts one target.
  void fill(const MicroBatch& batch) const;

  Tensor facts;  // as SampleScores::facts
  Tensor rows;   // [tokens, 1] int32: each token's row
};

class RowScores {
 public:
  RowScores(Storage& storage, int64_t classes);

  // All of the micro-batch's rows.
  SampleScores of(const MicroBatch& batch, const SampleLoss& loss) const {
    return of(batch, loss, 0, std::ssize(batch.sample_rows) - 1);
  }
  SampleScores of(const MicroBatch& batch, const SampleLoss& loss, int64_t first_sample, int64_t samples) const;
  // Once all samples have been scored: adds to the first `terms` of the model's terms. In an evaluation, each token
  // also gets its row's scores as its prediction.
  void report(const Pass& pass, const SampleLoss& loss, size_t terms) const;

 private:
  Tensor terms_, gradient_, scores_;
};

}  // namespace shardwise
