#include "models/graph/schedule.h"

#include <algorithm>
#include <array>
#include <climits>
#include <ranges>
#include <tuple>
#include <utility>

#include "models/graph/read_tokens.h"
#include "models/graph/whole_rows.h"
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

// A value with fixed rows counts whole.
int64_t elements_per_token(const ValueShape& shape) { return shape.width * shape.rows_for(1); }

Tensor shaped(const Tensor& memory, int64_t tokens, const ValueShape& shape) {
  return memory.reshaped(shape.rows_for(tokens), shape.width);
}

// Gives each value in turn the first slot that fits it. The result's memory is free until the result is written, and so
// is tried first.
SlotAssignment first_fit(const std::vector<Value>& values, Value result, const std::vector<ValueShape>& shapes,
                         const std::vector<bool>& is_tiled, const std::vector<Life>& lives) {
  SlotAssignment slots;
  if (result) slots.in_result = {result};
  for (const Value value : values) {
    const ValueShape& shape = shapes[value.index];
    const auto fits = [&](const std::vector<Value>& slot) {
      const auto clashes = [&](Value other) { return lives[value.index].overlaps(lives[other.index]); };
      const ValueShape& room = shapes[slot.front().index];
      return room.type == shape.type && (room.fixed_rows > 0) == (shape.fixed_rows > 0) &&
             is_tiled[slot.front().index] == is_tiled[value.index] &&
             elements_per_token(room) >= elements_per_token(shape) && std::ranges::none_of(slot, clashes);
    };
    if (result && lives[value.index].first < lives[result.index].first && fits(slots.in_result)) {
      slots.in_result.push_back(value);
    } else if (const auto slot = std::ranges::find_if(slots.scratch, fits); slot != slots.scratch.end()) {
      slot->push_back(value);
    } else {
      slots.scratch.push_back({value});
    }
  }
  return slots;
}

// The columns of the slots that hold all tokens, and then of those that hold only a tile.
std::array<int64_t, 2> scratch_width(const SlotAssignment& slots, const std::vector<ValueShape>& shapes,
                                     const std::vector<bool>& is_tiled) {
  std::array<int64_t, 2> columns{};
  for (const std::vector<Value>& slot : slots.scratch) {
    const int first = slot.front().index;
    columns.at(is_tiled[first] ? 1 : 0) += shapes[first].fixed_rows > 0 ? 0 : elements_per_token(shapes[first]);
  }
  return columns;
}

size_t first_node_of(Tail tail, const NodeList& list) {
  const auto ends_tail = [&](const Node& node) {
    return tail == Tail::whole || !node.tileable || (tail == Tail::read && node.adds_to_terms);
  };
  return std::ranges::find_if(list.nodes | std::views::reverse, ends_tail).base() - list.nodes.begin();
}

}  // namespace

PassSchedule::PassSchedule(const NodeList& list, Phase phase, Recompute level, Tail tail, bool on_tree)
    : list_(list), phase_(phase), shapes_(list.shapes) {
  const size_t first_tiled_node = first_node_of(tail, list);
  if (phase != Phase::evaluate) write_backward(level, first_tiled_node);  // it also decides what forward keeps
  if (phase != Phase::backward) {
    steps_.clear();
    for (const Node& node : list.nodes) steps_.push_back(node.forward);
    result_ = list.output;
    tiles_begin_ = first_tiled_node;
    tiles_end_ = steps_.size();
  }
  for (Step& step : steps_) {
    if (on_tree && step.needs_whole_rows)
      step = on_whole_rows(std::move(step), shapes_, static_cast<int>(list.shapes.size()));
  }
  if (tail == Tail::read) skip_unread_tokens(first_tiled_node);
  assign_slots();
}

void PassSchedule::skip_unread_tokens(size_t first_node) {
  TokenWiseSteps range{
      std::exchange(tiles_begin_, 0), std::exchange(tiles_end_, 0), {}, result_, static_cast<int>(list_.shapes.size())};
  if (first_node == list_.nodes.size()) return;
  if (first_node > 0) partly_read_ = list_.nodes[first_node - 1].forward.writes.front();
  for (const Node& node : list_.nodes | std::views::drop(first_node)) {
    for (const Value value : node.forward.writes) {
      if (value != result_) range.own_values.insert(value.index);
    }
  }
  keep_to_read_tokens(steps_, range, shapes_);
}

// One sweep from the last layer to the first. By the time that it reaches a layer, every reader of the layer's outputs
// is known, so it can decide whether to keep them or to run the layer again.
void PassSchedule::write_backward(Recompute level, size_t first_tiled_node) {
  Backward backward(list_, shapes_, level);
  output_gradient_ = backward.output_gradient();
  for (const Node& node : list_.nodes | std::views::reverse) {
    const Step& forward = node.forward;
    const bool tiled = static_cast<size_t>(&node - list_.nodes.data()) >= first_tiled_node;
    if (node.backward && backward.reaches(node)) {
      expect(static_cast<bool>(backward.gradient_of(forward.writes.front())), "a layer's output is never used");
      node.backward(backward);
    }
    backward.add_deferred(forward.writes.front());
    if (tiled) tiles_end_ = backward.step_count();
    const auto needed = [&](Value value) { return backward.needs(value); };
    if (node.rebuilt_from && level >= *node.rebuilt_from && std::ranges::any_of(forward.writes, needed)) {
      steps_.insert(steps_.begin(), forward);
      if (!tiled) ++tiles_begin_;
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

  // The last layers to be run again are the first to be differentiated, so the tiled steps lie together.
  tiles_end_ += steps_.size();
  std::ranges::move(backward.finish(), std::back_inserter(steps_));
}

// The widest values are placed first.
void PassSchedule::assign_slots() {
  std::vector<Life> lives = lives_of(steps_, shapes_.size());
  const Life tiles{2 * static_cast<int>(tiles_begin_), 2 * static_cast<int>(tiles_end_) - 1};
  is_tiled_.resize(shapes_.size());
  std::vector<Value> temporary;
  for (int index = 0; index < std::ssize(lives); ++index) {
    const Value value{index};
    const bool has_memory = value == list_.input || value == output_gradient_ || value == result_;
    const bool is_temporary = lives[index].exists() && !has_memory && std::ranges::count(kept_, value) == 0;
    if (is_temporary) temporary.push_back(value);
    Life& life = lives[index];
    if (tiles_begin_ == tiles_end_ || !life.overlaps(tiles)) continue;
    // Any other value that a tile touches must outlast all tiles.
    is_tiled_[index] = is_temporary && tiles.first <= life.first && life.last <= tiles.last;
    if (!is_tiled_[index]) life = {std::min(life.first, tiles.first), std::max(life.last, tiles.last)};
  }

  // Among values of one width, no single order is best for every shape. With the latest first, a last layer that can
  // work in place does so. With the longest-lived first, the result's memory goes to the value that is hardest to
  // place, such as the residual stream's gradient.
  const auto packed = [&](auto priority) {
    std::ranges::sort(temporary, std::greater{}, [&](Value value) {
      return std::tuple(elements_per_token(shapes_[value.index]), priority(lives[value.index]), value.index);
    });
    return first_fit(temporary, result_, shapes_, is_tiled_, lives);
  };
  const SlotAssignment latest_first = packed([](const Life& /*life*/) { return 0; });
  const SlotAssignment longest_first = packed([](const Life& life) { return life.last - life.first; });
  slots_ = std::min(latest_first, longest_first, [&](const SlotAssignment& a, const SlotAssignment& b) {
    return scratch_width(a, shapes_, is_tiled_) < scratch_width(b, shapes_, is_tiled_);
  });
}

double PassSchedule::flops_per_token(int64_t row_length) const {
  double flops = 0;
  for (const Step& step : steps_) flops += step.flops ? step.flops(row_length) : 0;
  return flops;
}

double PassSchedule::matmul_rows_per_token() const {
  double weighted = 0;
  for (const Step& step : steps_) weighted += step.flops ? step.flops(1) / step.matmul_rows_per_token : 0;
  return weighted > 0 ? flops_per_token(1) / weighted : 1;
}

std::vector<Tensor> PassSchedule::carve(Storage& storage) const {
  const auto tokens_of = [&](Value value) {
    if (shapes_[value.index].is_expanded) return storage.all_tokens();
    return is_tiled_[value.index] ? std::min(storage.tokens, storage.tile_tokens) : storage.tokens;
  };
  const auto take = [&](Carver& memory, Value value, int64_t tokens) {
    const ValueShape& shape = shapes_[value.index];
    return memory.take(shape.type.value_or(storage.type), shape.rows_for(tokens), shape.width);
  };
  std::vector<Tensor> tensors(shapes_.size());
  for (const Value value : kept_) tensors[value.index] = take(storage.saved, value, tokens_of(value));
  for (const std::vector<Value>& slot : slots_.scratch) {
    const Value widest = slot.front();
    const Tensor memory =
        take(storage.scratch, widest, is_tiled_[widest.index] ? tokens_of(widest) : storage.all_tokens());
    for (const Value value : slot) tensors[value.index] = shaped(memory, tokens_of(value), shapes_[value.index]);
  }
  return tensors;
}

Frame PassSchedule::open_frame(Pass& pass) const {
  Frame frame{.pass = pass, .tensors = carve(pass.storage), .partly_read = partly_read_};
  if (list_.input) frame.tensors[list_.input.index] = pass.input;
  if (output_gradient_) frame.tensors[output_gradient_.index] = pass.output_gradient;
  const Tensor& result = phase_ == Phase::backward ? pass.input_gradient : pass.output;
  for (const Value value : slots_.in_result) {
    const ValueShape& shape = shapes_[value.index];
    frame.tensors[value.index] =
        shaped(result, shape.is_expanded ? pass.storage.all_tokens() : pass.storage.tokens, shape);
  }
  return frame;
}

void PassSchedule::run_tile(const Frame& whole, int64_t first, int64_t count) const {
  Frame tile = whole;
  for (size_t index = 0; index < shapes_.size(); ++index) {
    Tensor& tensor = tile.tensors[index];
    const int64_t rows = shapes_[index].rows_per_token;
    if (tensor && shapes_[index].fixed_rows == 0)
      tensor = tensor.row_range(is_tiled_[index] ? 0 : first * rows, count * rows);
  }
  Tensor& keys = whole.pass.batch.noise_keys;
  const Tensor all_keys = std::exchange(keys, keys.row_range(first, count));
  for (size_t step = tiles_begin_; step < tiles_end_; ++step) steps_[step].call(tile);
  keys = all_keys;
}

void PassSchedule::run(Pass& pass) const {
  Frame frame = open_frame(pass);
  const Storage& storage = pass.storage;
  MicroBatch expanded;
  if (pass.batch.prefixes) {
    expanded = std::exchange(pass.batch, distinct_tokens_of(pass.batch));
    frame.expanded = &expanded;
  }
  for (size_t step = 0; step < tiles_begin_; ++step) steps_[step].call(frame);
  for (int64_t first = 0; tiles_begin_ < tiles_end_ && first < storage.tokens; first += storage.tile_tokens)
    run_tile(frame, first, std::min(storage.tile_tokens, storage.tokens - first));
  for (size_t step = tiles_end_; step < steps_.size(); ++step) steps_[step].call(frame);
  if (frame.expanded != nullptr) pass.batch = std::move(expanded);
}

}  // namespace shardwise
