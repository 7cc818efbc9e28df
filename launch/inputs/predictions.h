// What `eval` writes of each sample: an answer's span, a label, or the scores of a pair.
#pragma once

#include <functional>
#include <string>

#include "models/description.h"
#include "runtime/communicator.h"

namespace shardwise {

// Makes the members of a sample's line from its predictions.
using DescribePrediction = std::function<OrderedJson(int64_t sample, const Tensor& predictions)>;

// Each row's best span of at most `longest` tokens.
DescribePrediction describe_spans(const Samples& rows, int64_t longest);
DescribePrediction describe_classes(const std::vector<std::string>& labels);
// For DPO, `beta` turns log-probabilities into rewards.
DescribePrediction describe_pairs(const Samples& rows, const Model& model, std::optional<double> beta);

class PredictionLines {
 public:
  PredictionLines(int64_t samples, DescribePrediction describe) : samples_(samples), describe_(std::move(describe)) {}

  // A PredictionSink.
  void add(int64_t sample, const Tensor& predictions);
  // Every rank calls it, and rank 0 writes a JSON line for each sample, in their order.
  void write(const Path& path, Communicator& communicator) const;

 private:
  int64_t samples_;
  DescribePrediction describe_;
  std::string lines_;
};

}  // namespace shardwise
