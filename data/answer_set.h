// Rows of a question with its passage, and where in that the answer is. They fill the inputs of models/families/bert.h.
#pragma once

#include <vector>

#include "data/dataset.h"
#include "data/files/row_files.h"

namespace shardwise {

class AnswerSet final : public Dataset {
 public:
  // Refuses a row that is too long, since cutting it could cut off its answer. Rows need not know their answers,
  // unless `options` say that they are for training.
  AnswerSet(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return rows_.count(); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_; }
  RowLengths lengths() const override { return rows_.mean_of(length_sums_); }
  bool is_worth_showing() const override { return false; }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override { return rows_.fingerprint(coverage); }
  void visit_rows(const RowVisitor& visit) const override { rows_.visit_hashes(visit); }
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}  // done while tokenising

 private:
  int64_t vocabulary_;
  int64_t token_types_;
  int64_t longest_ = 0;
  RowLengths length_sums_;
  int64_t known_rows_ = 0;  // that say where their answer is
  RowFiles rows_;           // last, since its constructor fills in the counts above
};

}  // namespace shardwise
