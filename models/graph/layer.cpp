#include "models/graph/layer.h"

#include <algorithm>
#include <utility>

#include "runtime/error.h"

namespace shardwise {

Backward::Backward(const LayerList& list, std::vector<ValueShape>& shapes, Recompute level)
    : list_(list),
      shapes_(shapes),
      level_(level),
      gradients_(shapes.size()),
      deferred_(shapes.size()),
      wanted_(shapes.size()),
      needed_(shapes.size()),
      written_(shapes.size()) {
  // One sweep forward from the trained parameters finds the gradients that are wanted.
  if (list.input) wanted_[list.input.index] = list.wants_input_gradient;
  const auto wanted = [&](Value value) { return wants(value); };
  const auto trained = [&](size_t parameter) { return trains(parameter); };
  for (const Layer& layer : list.layers) {
    const Step& step = layer.forward;
    if (std::ranges::none_of(layer.parameters, trained) && std::ranges::none_of(step.reads, wanted) &&
        std::ranges::none_of(step.reusable, wanted))
      continue;
    reached_.insert(&layer);
    wanted_[step.writes.front().index] = true;
  }
}

Value Backward::make(ValueShape shape) {
  shapes_.push_back(shape);
  return {static_cast<int>(shapes_.size()) - 1};
}

void Backward::add(Step step) {
  for (const Value value : step.reads) need(value);
  for (const Value value : step.writes) {
    if (value && value.index < std::ssize(written_)) written_[value.index] = true;
  }
  steps_.push_back(std::move(step));
}

void Backward::need(Value value) {
  if (value && value.index < std::ssize(needed_) && !written_[value.index]) needed_[value.index] = true;
}

Value Backward::own_gradient_of(Value value) {
  const auto [sum, shared] = gradients_[value.index];
  if (!shared) return sum;
  const Value copy = make_like(value);
  add({.reads = {sum}, .writes = {copy}, .call = [copy, from = sum](const Frame& f) {
         f.pass.kernels.convert(f[copy], f[from]);
       }});
  replace_gradient(value, copy);
  return copy;
}

void Backward::add_gradient(Value value, Value term, bool shared) {
  const Value earlier = gradient_of(value);
  if (!earlier) {
    gradients_[value.index] = {term, shared};
    return;
  }
  const Value sum = make_like(value);
  add({.reads = {earlier}, .writes = {sum}, .reusable = {term}, .call = [=](const Frame& f) {
         f.pass.kernels.dropout_add(f[sum], f[term], f[earlier], f.pass.dropout(/*probability=*/0, /*site=*/0));
       }});
  replace_gradient(value, sum);
}

Value Backward::undo_dropout(Value gradient, DropoutSite site, float scale) {
  if (site.probability == 0 && scale == 1) return gradient;
  const Value before = make_like(gradient);
  add({.writes = {before}, .reusable = {gradient}, .call = [=](const Frame& f) {
         f.pass.kernels.dropout_add(f[before], f[gradient], {}, site.in(f.pass, scale));
       }});
  return before;
}

void Backward::defer(Value value, Step step) { deferred_[value.index].push_back(std::move(step)); }

void Backward::add_deferred(Value value) {
  for (Step& step : std::exchange(deferred_[value.index], {})) add(std::move(step));
}

bool Backward::may_rebuild_late(Value value, Recompute rebuilt_from) const {
  return level_ >= rebuilt_from && !needs(value) && !deferred_[value.index].empty();
}

}  // namespace shardwise
