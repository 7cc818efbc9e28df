// What a unit graph is made of: values, the steps that compute them, and nodes. A node pairs a layer's forward
// step with its backward steps.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "models/unit_graph.h"
#include "runtime/tuning.h"

namespace shardwise {

// A running pass, with the memory of its values.
struct Frame {
  // An absent value gives an absent tensor.
  Tensor operator[](Value value) const { return value ? tensors[value.index] : Tensor{}; }
  // While text is generated, what the node with this output keeps between passes. Otherwise null.
  std::any* generation_state(Value output) const {
    return pass.generation_states != nullptr ? &(*pass.generation_states)[output.index] : nullptr;
  }

  Pass& pass;
  std::vector<Tensor> tensors;
  // With shared prefixes, pass.batch has only the distinct tokens, and this is the whole micro-batch.
  MicroBatch* expanded = nullptr;
  Value partly_read{};  // A value of which only the rows in pass.batch.read are read.
};

// A few kernel calls, and the values that they touch. Absent values in the lists are passed over.
struct Step {
  std::vector<Value> reads{};  // a value that is changed in place is also among the writes
  std::vector<Value> writes{};
  std::vector<Value> reusable{};  // further reads, which the kernel allows to be the same memory as its output
  std::function<void(const Frame&)> call{};
  std::function<double(int64_t row_length)> flops{};  // for one token; absent where they are negligible
  double matmul_rows_per_token = 1;
  bool needs_whole_rows = false;  // With shared prefixes it runs on all tokens, and not only on the distinct ones.
};

// Step::flops for multiplying each token by a matrix of this many elements.
inline auto matmul_flops(int64_t elements) {
  return [elements](int64_t /*row_length*/) { return 2 * static_cast<double>(elements); };
}

// A step's offer to sum a gradient down its columns on its way. A bias may take it up as its own gradient.
class ColumnSums {
 public:
  // The kernel's argument. It is absent unless a bias has taken the offer.
  Tensor in(const Frame& f) const { return *bias_ ? f.pass.gradients[bias_->value_or(0)] : Tensor{}; }
  void give_to(size_t bias) const { *bias_ = bias; }

 private:
  // The step holds a copy, and the offer is taken after that was made.
  std::shared_ptr<std::optional<size_t>> bias_ = std::make_shared<std::optional<size_t>>();
};

class Backward;
struct NodeList;

struct Node {
  Step forward{};
  // From this level on, backward runs `forward` again. Without one, what backward needs of it is always kept.
  std::optional<Recompute> rebuilt_from = Recompute::block;
  // It is called only if the layer has a trained parameter, or reads a value whose gradient is wanted.
  std::function<void(Backward&)> backward{};
  std::vector<size_t> parameters{};  // their numbers within the unit
  bool tileable = true;              // it can run on any range of tokens, given only their rows and their dropout keys
  bool adds_to_terms = false;        // for every token, whether or not the head reads it
  // For a layer that can take adapters or be quantised: its weights, and what appends its tuned form to a list.
  std::vector<Projection> projections{};
  std::function<void(UnitTuner& tuner, NodeList& list, std::optional<Recompute> rebuilt_from)> append_tuned{};
};

// A unit as a straight list of nodes.
struct NodeList {
  Value make(ValueShape shape) {
    shapes.push_back(shape);
    return {static_cast<int>(shapes.size()) - 1};
  }

  std::vector<ValueShape> shapes{};  // by value
  std::vector<Node> nodes{};
  Value input{};  // absent in a model's first unit
  Value output{};
  std::set<size_t> frozen{};  // parameters
  bool wants_input_gradient = true;
};

// Collects the steps of a backward pass as the nodes are visited from last to first, and tracks where the gradient of
// each value has been summed so far.
class Backward {
 public:
  // It adds the shapes of the values that it makes to `shapes`.
  Backward(const NodeList& list, std::vector<ValueShape>& shapes, Recompute level);

  bool trains(size_t parameter) const { return !list_.frozen.contains(parameter); }
  // Whether a forward value's gradient leads to a trained parameter, in this unit or an earlier one.
  bool wants(Value value) const { return value && wanted_[value.index]; }
  // Whether a layer has any gradient to compute.
  bool reaches(const Node& node) const { return reached_.contains(&node); }

  // The gradient of the unit's output, which the pass is given and never changes.
  Value output_gradient() const { return output_gradient_; }

  Value make(ValueShape shape);
  Value make_like(Value value) { return make(shapes_[value.index]); }
  void add(Step step);
  // The same for a step that offers the column sums of the first value that it writes.
  void add(Step step, const ColumnSums& offer);

  // The sum of what the value's consumers have contributed so far. Absent before the first.
  Value gradient_of(Value value) const { return gradients_[value.index].sum; }
  // The same, in memory that the caller may change in place.
  Value own_gradient_of(Value value);
  // For a kernel that has added gradient_of(value) to its result itself, and so has rounded only once.
  void replace_gradient(Value value, Value sum) { gradients_[value.index] = {sum}; }
  // Adds one more term. If it is `shared`, others read it too, so it is never changed in place.
  void add_gradient(Value value, Value term, bool shared = false);

  // Returns the gradient before a dropout and a `scale`, given the one after them.
  Value undo_dropout(Value gradient, DropoutSite site, float scale = 1);

  // Adds a gradient's column sums to a bias's gradient, within a kernel that touches it anyway if there is one.
  void add_bias_gradient(size_t bias, Value gradient);
  // For a step that reads `gradient`, and can sum it.
  ColumnSums offer_for_reading(Value gradient);

  // Holds a step back until the layer that computes `value` has added its backward steps.
  void defer(Value value, Step step);
  void add_deferred(Value value);
  // Whether only deferred steps read a forward value, and this level does not keep it.
  bool may_rebuild_late(Value value, Recompute rebuilt_from) const;

  // Whether a forward value must be there when backward begins, kept or recomputed.
  bool needs(Value value) const { return value && needed_[value.index]; }
  void need(Value value);

  size_t step_count() const { return steps_.size(); }
  std::vector<Step> finish();

 private:
  struct Gradient {
    Value sum{};
    bool shared = false;
  };

  void add_summing_step(size_t bias, Value gradient);

  const NodeList& list_;
  std::set<const Node*> reached_;
  std::vector<ValueShape>& shapes_;
  Recompute level_;
  Value output_gradient_;
  std::vector<Step> steps_;
  std::map<int, ColumnSums> offers_;    // by the gradient that they would sum
  std::vector<size_t> waiting_biases_;  // for the sums of the output's gradient
  // The rest are indexed by forward value.
  std::vector<Gradient> gradients_;
  std::vector<std::vector<Step>> deferred_;
  std::vector<bool> wanted_;
  std::vector<bool> needed_;
  std::vector<bool> written_;
};

}  // namespace shardwise
