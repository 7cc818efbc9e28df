// Token files joined end to end. Sample i is tokens i * T to i * T + T: T inputs, and their successors as targets.
// The end of a stream of text makes a last, shorter sample. That of a stream of ids is left over, as in llm.c.
#pragma once

#include <span>
#include <vector>

#include "data/dataset.h"
#include "data/files/token_file.h"

namespace shardwise {

class TokenStream final : public Dataset {
 public:
  TokenStream(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return divide_up(targets_, length_); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return length_; }
  bool is_worth_showing() const override;
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void visit_rows(const RowVisitor& visit) const override;
  void check(const Samples& run, int rank, int ranks) const override;

 private:
  void read_tokens(int64_t first, std::span<int32_t> ids) const;

  int64_t length_;
  int64_t targets_ = 0;  // of all samples
  bool as_bytes_ = false;
  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_{0};  // of each file in the stream, and the stream's end
};

}  // namespace shardwise
