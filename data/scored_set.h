// Samples that get a score as a whole: pairs of a chosen and a rejected row, or rows with a label.
#pragma once

#include <vector>

#include "data/dataset.h"
#include "data/files/row_files.h"

namespace shardwise {

// It fills "input_ids" and "label", for DPO also "targets", and for BERT "token_type_ids".
class ScoredSet final : public Dataset {
 public:
  ScoredSet(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return rows_.count(); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_sample_; }
  int64_t longest_row() const override { return longest_row_; }
  RowLengths lengths() const override { return rows_.mean_of(length_sums_); }
  bool is_worth_showing() const override { return true; }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override { return rows_.fingerprint(coverage); }
  void visit_rows(const RowVisitor& visit) const override { rows_.visit_hashes(visit); }
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}  // done while tokenising

 private:
  using Tokens = std::vector<RowFiles::Token>;

  // In DPO a row's last token is only a target.
  int64_t inputs_of(int64_t tokens) const { return task_ == RowTask::dpo && tokens > 0 ? tokens - 1 : tokens; }
  std::vector<std::span<const RowFiles::Token>> rows_in(const Tokens& sample) const;
  // NaN if it has none.
  float label_of(const Tokens& sample) const;

  RowTask task_;
  int64_t vocabulary_;
  int64_t token_types_;
  std::shared_ptr<const ClassNumbers> classes_;
  int64_t longest_sample_ = 0;
  int64_t longest_row_ = 0;
  RowLengths length_sums_;
  DataNotes notes_;
  RowFiles rows_;  // last, since its constructor fills in the counts above
};

}  // namespace shardwise
