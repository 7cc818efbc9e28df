// Files in which each row is one sample: conversations, prompts with completions, or ids with labels.
#pragma once

#include <vector>

#include "data/dataset.h"
#include "data/files/row_files.h"

namespace shardwise {

class RowSet final : public Dataset {
 public:
  RowSet(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return rows_.count(); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_; }
  RowLengths lengths() const override { return rows_.mean_of(length_sums_); }
  bool is_worth_showing() const override { return true; }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override { return rows_.fingerprint(coverage); }
  void visit_rows(const RowVisitor& visit) const override { rows_.visit_hashes(visit); }
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}  // done while tokenising

 private:
  // How many of a row's tokens are inputs.
  int64_t inputs_of(int64_t tokens) const;

  int64_t vocabulary_;
  int64_t length_;
  int64_t short_context_;
  int64_t longest_ = 0;
  RowLengths length_sums_;
  int64_t cut_rows_ = 0;
  int64_t idle_rows_ = 0;  // without a target
  RowFiles rows_;          // last, since its constructor fills in the counts above
};

}  // namespace shardwise
