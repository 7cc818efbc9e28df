// A training or evaluation set: samples that a run can also describe, check, and recognise when it resumes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "data/order.h"
#include "runtime/io/hash.h"
#include "runtime/row_lengths.h"
#include "runtime/samples.h"

namespace shardwise {

class Dataset : public Samples {
 public:
  using RowVisitor = std::function<void(int64_t sample, uint64_t hash)>;
  static constexpr int64_t within_stream = -1;  // in place of a sample, for a row that has been joined to others

  virtual int64_t longest_sample() const = 0;
  // It is shorter where a sample has two rows.
  virtual int64_t longest_row() const { return longest_sample(); }
  virtual RowLengths lengths() const { return RowLengths::all_of(static_cast<double>(longest_sample())); }
  // Whether a sample shows how the files were read: true for text, and for rows with their targets.
  virtual bool is_worth_showing() const = 0;
  // One line, for people.
  virtual std::string summary() const = 0;
  // A digest of its ids, whatever files they came from. It reads them, so keep the result.
  virtual std::string fingerprint(Coverage coverage) const = 0;
  // Gives a hash of the ids of each row that the set was made of, in the order of the samples.
  virtual void visit_rows(const RowVisitor& /*visit*/) const {}
  // Refuses an id outside the vocabulary before a run would stumble on it. Each rank checks a share.
  // `run` is what will be read of this set; a corpus far larger than that is not read whole.
  virtual void check(const Samples& run, int rank, int ranks) const = 0;
  // The first `places` samples that a run reads, in order. Without a seed it is not shuffled.
  virtual std::unique_ptr<const Samples> in_order(int64_t places, std::optional<uint64_t> seed) const {
    return std::make_unique<SampleOrder>(*this, places, seed);
  }
};

}  // namespace shardwise
