#include "models/graph/schedule.h"

#include <algorithm>
#include <climits>
#include <ranges>

#include "runtime/error.h"

namespace shardwise {
namespace {

// The time for which a value holds its memory. Step s reads its reusable values at 2s and does all else at 2s + 1, so
// its output may take the place of a reusable value that is not read again.
struct Life {
  int first = INT_MAX;
  int last = -1;

  bool exists() const { return last >= 0; }
  bool overlaps(const Life& other) const { return first <= other.last && other.first <= last; }
};

std::vector<Life> lives_of(const std::vector<Step>& steps, size_t values) {
  std::vector<Life> lives(values);
  const auto touch = [&](const std::vector<Value>& touched, int time) {
    for (const Value value : touched) {
      if (value) lives[value.index] = {std::min(lives[value.index].first, time), time};
    }
  };
  for (int index = 0; index < std::ssize(steps); ++index) {
    touch(steps[index].reusable, 2 * index);
    touch(steps[index].reads, 2 * index + 1);
    touch(steps[index].writes, 2 * index + 1);
  }
  return lives;
}

}  // namespace

PassSchedule::PassSchedule(const LayerList& list, Phase phase, Recompute level)
    : list_(list), phase_(phase), shapes_(list.shapes) {
  if (phase != Phase::evaluate) write_backward(level);  // it also decides what forward keeps
  if (phase != Phase::backward) {
    steps_.clear();
    for (const Layer& layer : list.layers) steps_.push_back(layer.forward);
    result_ = list.output;
  }
  assign_slots();
}

// One sweep from the last layer to the first. By the time that it reaches a layer, every reader of the layer's outputs
// is known, so it can decide whether to keep them or to run the layer again.
void PassSchedule::write_backward(Recompute level) {
  Backward backward(list_, shapes_, level);
  output_gradient_ = backward.make_like(list_.output);
  backward.add_gradient(list_.output, output_gradient_, /*shared=*/true);
  for (const Layer& layer : list_.layers | std::views::reverse) {
    const Step& forward = layer.forward;
    if (layer.backward && backward.reaches(layer)) {
      expect(static_cast<bool>(backward.gradient_of(forward.writes.front())), "a layer's output is never used");
      layer.backward(backward);
    }
    backward.add_deferred(forward.writes.front());
    const auto needed = [&](Value value) { return backward.needs(value); };
    if (layer.rebuilt_from && level >= *layer.rebuilt_from && std::ranges::any_of(forward.writes, needed)) {
      steps_.insert(steps_.begin(), forward);
      for (const Value value : forward.reads) backward.need(value);
      for (const Value value : forward.reusable) backward.need(value);
      continue;
    }
    for (const Value value : forward.writes) {
      if (needed(value) && std::ranges::count(kept_, value) == 0) kept_.push_back(value);
    }
  }
  expect(std::ranges::count(kept_, list_.output) == 0,
         "a unit ends with a layer whose backward pass reads its own output");
  if (backward.wants(list_.input)) {
    expect(static_cast<bool>(backward.gradient_of(list_.input)), "a unit's input is never used");
    result_ = backward.own_gradient_of(list_.input);
  }

  std::ranges::move(backward.take_steps(), std::back_inserter(steps_));
}

// First fit, widest first. The result's memory is free until the result is written, and so is tried first.
void PassSchedule::assign_slots() {
  const std::vector<Life> lives = lives_of(steps_, shapes_.size());
  std::vector<Value> temporary;
  for (int index = 0; index < std::ssize(lives); ++index) {
    const Value value{index};
    const bool has_memory = value == list_.input || value == output_gradient_ || value == result_;
    if (lives[index].exists() && !has_memory && std::ranges::count(kept_, value) == 0) temporary.push_back(value);
  }
  // Among equals the latest goes first, so that a last layer which can work in place does so.
  std::ranges::sort(temporary, std::greater{},
                    [&](Value value) { return std::pair(shapes_[value.index].width, value.index); });

  if (result_) in_result_ = {result_};
  for (const Value value : temporary) {
    const ValueShape& shape = shapes_[value.index];
    const auto fits = [&](const std::vector<Value>& slot) {
      const auto clashes = [&](Value other) { return lives[value.index].overlaps(lives[other.index]); };
      const ValueShape& room = shapes_[slot.front().index];
      return room.fp32 == shape.fp32 && room.rows == shape.rows && room.width >= shape.width &&
             std::ranges::none_of(slot, clashes);
    };
    if (result_ && lives[value.index].first < lives[result_.index].first && fits(in_result_)) {
      in_result_.push_back(value);
    } else if (const auto slot = std::ranges::find_if(slots_, fits); slot != slots_.end()) {
      slot->push_back(value);
    } else {
      slots_.push_back({value});
    }
  }
}

double PassSchedule::flops_per_token(int64_t row_length) const {
  double flops = 0;
  for (const Step& step : steps_) flops += step.flops ? step.flops(row_length) : 0;
  return flops;
}

std::vector<Tensor> PassSchedule::carve(Storage& storage) const {
  const auto take = [&](Carver& memory, Value value) {
    const ValueShape& shape = shapes_[value.index];
    return memory.take(shape.fp32 ? DType::fp32 : storage.type, shape.rows > 0 ? shape.rows : storage.tokens,
                       shape.width);
  };
  std::vector<Tensor> tensors(shapes_.size());
  for (const Value value : kept_) tensors[value.index] = take(storage.saved, value);
  for (const std::vector<Value>& slot : slots_) {
    const Tensor memory = take(storage.scratch, slot.front());
    for (const Value value : slot) tensors[value.index] = memory.reshaped(memory.rows, shapes_[value.index].width);
  }
  return tensors;
}

Frame PassSchedule::open_frame(Pass& pass) const {
  Frame frame{pass, carve(pass.storage)};
  if (list_.input) frame.tensors[list_.input.index] = pass.input;
  if (output_gradient_) frame.tensors[output_gradient_.index] = pass.output_gradient;
  const Tensor& result = phase_ == Phase::backward ? pass.input_gradient : pass.output;
  for (const Value value : in_result_)
    frame.tensors[value.index] = result.reshaped(pass.storage.tokens, shapes_[value.index].width);
  return frame;
}

}  // namespace shardwise
