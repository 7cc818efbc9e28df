// What a unit graph is made of: values, the steps that compute them, and layers that pair a forward step with its
// backward steps.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

// Names a [tokens, width] tensor of one graph. It gets its memory when a pass is scheduled.
struct Value {
  int index = -1;

  // False for an optional value that was left out.
  explicit operator bool() const { return index >= 0; }
  bool operator==(const Value&) const = default;
};

struct ValueShape {
  int64_t width = 0;
  bool fp32 = false;  // otherwise it has the model's type
};

// A running pass, with the memory of its values.
struct Frame {
  // An absent value gives an absent tensor.
  Tensor operator[](Value value) const { return value ? tensors[value.index] : Tensor{}; }

  Pass& pass;
  std::vector<Tensor> tensors;
};

// A few kernel calls, and the values that they touch. Absent values in the lists are passed over.
struct Step {
  std::vector<Value> reads{};  // a value that is changed in place is also among the writes
  std::vector<Value> writes{};
  std::vector<Value> reusable{};  // further reads, which the kernel allows to be the same memory as its output
  std::function<void(const Frame&)> call{};
};

// Collects the steps of a backward pass as the layers are visited from last to first, and tracks where the gradient of
// each value has been summed so far.
class Backward {
 public:
  // It adds the shapes of the values that it makes to `shapes`.
  Backward(std::vector<ValueShape>& shapes, Recompute level);

  Value make(ValueShape shape);
  Value make_like(Value value) { return make(shapes_[value.index]); }
  void add(Step step);

  // The sum of what the value's consumers have contributed so far. Absent before the first.
  Value gradient_of(Value value) const { return gradients_[value.index].sum; }
  // The same, in memory that the caller may change in place.
  Value own_gradient_of(Value value);
  // For a kernel that has added gradient_of(value) to its result itself, and so has rounded only once.
  void replace_gradient(Value value, Value sum) { gradients_[value.index] = {sum}; }
  // Adds one more term. If it is `shared`, others read it too, so it is never changed in place.
  void add_gradient(Value value, Value term, bool shared = false);

  // Holds a step back until the layer that computes `value` has added its backward steps.
  void defer(Value value, Step step);
  void add_deferred(Value value);
  // Whether only deferred steps read a forward value, and this level does not keep it.
  bool may_rebuild_late(Value value, Recompute rebuilt_from) const;

  // Whether a forward value must be there when backward begins, kept or recomputed.
  bool needs(Value value) const { return value && needed_[value.index]; }
  void need(Value value);

  std::vector<Step> take_steps() { return std::move(steps_); }

 private:
  struct Gradient {
    Value sum{};
    bool shared = false;
  };

  std::vector<ValueShape>& shapes_;
  Recompute level_;
  std::vector<Step> steps_;
  // The rest are indexed by forward value.
  std::vector<Gradient> gradients_;
  std::vector<std::vector<Step>> deferred_;
  std::vector<bool> needed_;
  std::vector<bool> written_;
};

struct Layer {
  Step forward{};
  Recompute rebuilt_from = Recompute::block;  // from this level on, backward runs `forward` again
  std::function<void(Backward&)> backward{};
  std::function<double(int64_t row_length)> flops{};  // of forward, for one token; absent where they are negligible
};

// A unit as a straight list of layers.
struct LayerList {
  std::vector<ValueShape> shapes{};  // by value
  std::vector<Layer> layers{};
  Value input{};  // absent in a model's first unit
  Value output{};
};

}  // namespace shardwise
