// The answers that an evaluation finds: each row's best span of tokens.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/communicator.h"
#include "runtime/io/file.h"
#include "runtime/samples.h"

namespace shardwise {

class Spans {
 public:
  Spans(const Samples& rows, int64_t longest) : rows_(rows), longest_(longest) {}

  // A PredictionSink for the logits of start and end.
  void add(int64_t row, const Tensor& logits);
  // Every rank calls it, and rank 0 writes a JSON line for each row, in their order.
  void write(const Path& path, Communicator& communicator) const;

 private:
  const Samples& rows_;
  int64_t longest_;
  std::string lines_;
};

}  // namespace shardwise
