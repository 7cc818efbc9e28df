// Going forward, each token gets its distinct token's values, and each distinct token takes the result of its first
// copy. The backward pass is the transpose of that: only the first copy gets the result's gradient, and the gradients
// of all copies are added up.
#include "models/graph/whole_rows.h"

#include <utility>

namespace shardwise {
namespace {

struct ExpandedCopy {
  Value distinct, expanded;
  bool is_gradient;
};

void move_rows(const Frame& f, const ExpandedCopy& copy, bool expands) {
  const PrefixTree& tree = f.expanded->prefixes;
  const Tensor distinct = one_row_each(f[copy.distinct], tree.firsts.rows);
  const Tensor expanded = one_row_each(f[copy.expanded], tree.nodes.rows);
  const Tensor& to = expands ? expanded : distinct;
  const Tensor& from = expands ? distinct : expanded;
  if (copy.is_gradient) return f.pass.kernels.sum_rows(to, from, expands ? tree.first_copies : tree.copies);
  f.pass.kernels.embed(to, from, expands ? tree.nodes : tree.firsts, /*accumulate=*/false);
}

}  // namespace

Step on_whole_rows(Step step, std::vector<ValueShape>& shapes, int first_gradient) {
  const auto copies_of = [&](const std::vector<Value>& values) {
    std::vector<ExpandedCopy> copies;
    for (const Value value : values) {
      if (!value || shapes[value.index].is_expanded || shapes[value.index].fixed_rows > 0) continue;
      copies.push_back({value, {static_cast<int>(shapes.size())}, value.index >= first_gradient});
      shapes.push_back(shapes[value.index]);
      shapes.back().is_expanded = true;
    }
    return copies;
  };
  const std::vector<ExpandedCopy> inputs = copies_of(step.reads);
  const std::vector<ExpandedCopy> outputs = copies_of(step.writes);
  for (const std::vector<ExpandedCopy>* copies : {&inputs, &outputs}) {
    for (const ExpandedCopy& copy : *copies) step.writes.push_back(copy.expanded);
  }
  step.call = [=, call = std::move(step.call)](const Frame& f) {
    Frame whole = f;
    for (const std::vector<ExpandedCopy>* copies : {&inputs, &outputs}) {
      for (const ExpandedCopy& copy : *copies) whole.tensors[copy.distinct.index] = f[copy.expanded];
    }
    for (const ExpandedCopy& copy : inputs) move_rows(f, copy, /*expands=*/true);
    std::swap(f.pass.batch, *f.expanded);
    call(whole);
    std::swap(f.pass.batch, *f.expanded);
    for (const ExpandedCopy& copy : outputs) move_rows(f, copy, /*expands=*/false);
  };
  return step;
}

MicroBatch distinct_tokens_of(const MicroBatch& batch) {
  const PrefixTree& tree = batch.prefixes;
  return {.inputs = {{{"input_ids", tree.ids}}},
          .positions = tree.positions,
          .noise_keys = batch.noise_keys.row_range(0, tree.ids.rows),
          .row_offsets = tree.row_offsets,
          .read = batch.read};
}

}  // namespace shardwise
