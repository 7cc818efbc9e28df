#include "models/objectives/row_scores.h"

#include <algorithm>
#include <cmath>

namespace shardwise {

void RowFacts::carve(std::vector<Tensor>& prepared, Carver& memory, const MicroBatchSize& size) {
  prepared.push_back(memory.take(DType::fp32, size.rows, 2));
  prepared.push_back(memory.take(DType::int32, size.tokens, 1));
}

void RowFacts::fill(const MicroBatch& batch) const {
  const std::span<const int32_t> offsets = batch.row_offsets;
  for (int32_t row = 0; row < facts.rows; ++row) {
    const float label = *batch.inputs[label_name].row<float>(offsets[row]);
    facts.row<float>(row)[0] = std::isnan(label) ? 0 : label;
    facts.row<float>(row)[1] = std::isnan(label) ? 0 : 1;
    std::fill(rows.row<int32_t>(offsets[row]), rows.row<int32_t>(offsets[row + 1]), row);
  }
}

// There are at most as many rows as tokens.
RowScores::RowScores(Storage& storage, int64_t classes)
    : terms_(storage.scratch.take(DType::fp32, most_sample_terms, round_up(storage.all_tokens(), 64))),
      gradient_(storage.scratch.take(DType::fp32, storage.all_tokens(), classes)),
      scores_(storage.scratch.take(DType::fp32, storage.all_tokens(), classes)) {}

SampleScores RowScores::of(const MicroBatch& batch, const SampleLoss& loss, int64_t first_sample,
                           int64_t samples) const {
  const auto rows = [&](const Tensor& all) {
    return all.row_range(first_sample * loss.rows_per_sample(), samples * loss.rows_per_sample());
  };
  return {terms_.column_range(first_sample, samples), rows(gradient_), rows(scores_), rows(RowFacts(batch).facts)};
}

void RowScores::report(const Pass& pass, const SampleLoss& loss, size_t terms) const {
  const SampleScores all = of(pass.batch, loss);
  for (size_t term = 0; term < terms; ++term) {
    const Tensor values = all.terms.row_range(static_cast<int64_t>(term), 1);
    pass.kernels.add_sum(pass.terms[term].sum, values.reshaped(1, values.columns));
  }
  if (pass.output) pass.kernels.embed(pass.output, all.scores, RowFacts(pass.batch).rows, /*accumulate=*/false);
}

}  // namespace shardwise
