#include "models/graph/node.h"

#include <algorithm>
#include <utility>

#include "runtime/error.h"

namespace shardwise {

Backward::Backward(const NodeList& list, std::vector<ValueShape>& shapes, Recompute level)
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
  for (const Node& node : list.nodes) {
    const Step& step = node.forward;
    if (std::ranges::none_of(node.parameters, trained) && std::ranges::none_of(step.reads, wanted) &&
        std::ranges::none_of(step.reusable, wanted))
      continue;
    reached_.insert(&node);
    wanted_[step.writes.front().index] = true;
  }
  output_gradient_ = make_like(list.output);
  add_gradient(list.output, output_gradient_, /*shared=*/true);
}

Value Backward::make(ValueShape shape) {
  shapes_.push_back(shape);
  return {static_cast<int>(shapes_.size()) - 1};
}

void Backward::add(Step step) {
  for (const Value value : step.reads) need(value);
  for (const Value value : step.writes) {
    if (value && value.index < std::ssize(written_)) written_[value.index] = true;
    offers_.erase(value.index);
  }
  steps_.push_back(std::move(step));
}

void Backward::add(Step step, const ColumnSums& offer) {
  const Value summed = step.writes.front();
  add(std::move(step));
  if (summed) offers_.emplace(summed.index, offer);
}

// No step of this pass writes the output's gradient, but it outlasts them all, so its sums can wait for a reader.
void Backward::add_bias_gradient(size_t bias, Value gradient) {
  if (const auto offer = offers_.extract(gradient.index)) return offer.mapped().give_to(bias);
  if (gradient == output_gradient_) return waiting_biases_.push_back(bias);
  add_summing_step(bias, gradient);
}

ColumnSums Backward::offer_for_reading(Value gradient) {
  ColumnSums offer;
  if (gradient != output_gradient_ || waiting_biases_.empty()) return offer;
  offer.give_to(waiting_biases_.back());
  waiting_biases_.pop_back();
  return offer;
}

void Backward::add_summing_step(size_t bias, Value gradient) {
  add({.reads = {gradient}, .call = [=](const Frame& f) {
         if (f.pass.gradients[bias]) f.pass.kernels.add_column_sums(f.pass.gradients[bias], f[gradient]);
       }});
}

std::vector<Step> Backward::finish() {
  for (const size_t bias : waiting_biases_) add_summing_step(bias, output_gradient_);
  return std::move(steps_);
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
         f.pass.kernels.add(f[sum], f[term], f[earlier]);
       }});
  replace_gradient(value, sum);
}

Value Backward::undo_dropout(Value gradient, DropoutSite site, float scale) {
  if (site.probability == 0 && scale == 1) return gradient;
  const Value before = make_like(gradient);
  const ColumnSums sums;
  const auto call = [=](const Frame& f) {
    f.pass.kernels.dropout_add(f[before], f[gradient], {}, site.in(f.pass, scale), sums.in(f));
  };
  add({.writes = {before}, .reusable = {gradient}, .call = call}, sums);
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
