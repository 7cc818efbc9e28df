#include "models/graph/linear.h"

#include <memory>
#include <tuple>
#include <utility>

#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

using SharedLinear = std::shared_ptr<const LinearLayer>;

// The LoRA branch comes first and the base's product is added to it, so the small term is not lost in rounding.
void linear_forward(const LinearLayer& layer, const Frame& f) {
  const Dropout dropout = layer.dropout.in(f.pass, layer.scale);
  Tensor so_far = dropout.changes_values() ? Tensor{} : f[layer.added];
  if (layer.lora) {
    layer.lora->expand(f, f[layer.y], so_far);
    so_far = f[layer.y];
  }
  for (const auto& [linear, columns] : layer.pieces)
    linear.forward(f.pass, columns.of(f[layer.y]), f[layer.x], columns.of(so_far));
  if (dropout.changes_values()) f.pass.kernels.dropout_add(f[layer.y], f[layer.y], f[layer.added], dropout);
}

// An activation's backward kernel can rebuild x on its way, so a step that reads x waits for it.
void add_reader_of_x(const LinearLayer& layer, Backward& b, Step step) {
  layer.follows_activation ? b.defer(layer.x, std::move(step)) : b.add(std::move(step));
}

void add_weight_gradients(const LinearLayer& layer, Backward& b, Value dy) {
  for (const LinearLayer::Piece& piece : layer.pieces) {
    Linear linear = piece.linear;
    linear.has_bias = linear.has_bias && b.trains(linear.first + 1);
    if (linear.has_bias && layer.pieces.size() == 1) {
      b.add_bias_gradient(linear.first + 1, dy);
      linear.has_bias = false;
    }
    Step step{.reads = {dy}, .call = [linear, columns = piece.columns, dy, x = layer.x](const Frame& f) {
                linear.backward_to_weights(f.pass, columns.of(f[dy]), f[x]);
              }};
    if (b.trains(linear.first)) {
      step.reads.push_back(layer.x);
      step.flops = matmul_flops(layer.inputs * piece.columns.count);
      add_reader_of_x(layer, b, std::move(step));
    } else if (linear.has_bias) {
      b.add(std::move(step));
    }
  }
}

void linear_backward(const SharedLinear& layer, Backward& b) {
  if (b.wants(layer->added)) b.add_gradient(layer->added, b.gradient_of(layer->y), /*shared=*/true);
  const Value dy = b.undo_dropout(b.gradient_of(layer->y), layer->dropout, layer->scale);
  add_weight_gradients(*layer, b, dy);
  Value narrow_gradient;
  if (layer->lora) {
    narrow_gradient = layer->lora->backward_to_narrow(b, dy);
    add_reader_of_x(*layer, b, layer->lora->down_gradient(b, narrow_gradient));
  }
  if (!b.wants(layer->x)) return;

  const Value earlier = b.gradient_of(layer->x);
  const Value dx = b.make_like(layer->x);
  const auto to_input = [=](const Frame& f) {
    Tensor so_far = f[earlier];
    if (layer->lora) layer->lora->backward_to_input(f, f[dx], f[narrow_gradient], std::exchange(so_far, f[dx]));
    for (const auto& [linear, columns] : layer->pieces)
      linear.backward_to_input(f.pass, f[dx], columns.of(f[dy]), std::exchange(so_far, f[dx]));
  };
  b.add({.reads = {dy, earlier, narrow_gradient},
         .writes = {dx},
         .call = to_input,
         .flops = matmul_flops(layer->inputs * (layer->outputs + (layer->lora ? layer->lora->width() : 0)))});
  b.replace_gradient(layer->x, dx);
}

// The parts from `first` up to `end`, as a parameter of their own.
Parameter some_parts(Parameter whole, size_t first, size_t end) {
  whole.parts = std::vector(&whole.parts[first], &whole.parts[first] + (end - first));
  whole.name = whole.parts.front().name;
  whole.shape.front() = 0;
  for (const Parameter::Part& part : whole.parts) whole.shape.front() += part.rows;
  return whole;
}

// Fused projections stay in one piece while they are stored in the same way. NF4's blocks start anew in each tensor, so
// a tensor that ends within a block also ends its piece.
std::vector<LinearLayer::Piece> pieces_for(const LinearLayer& layer, UnitTuner& tuner) {
  const Tuning& tuning = tuner.tuning;
  const Linear whole = layer.pieces.front().linear;
  const Parameter weight = tuner.parameter(whole.first);
  const Parameter bias = whole.has_bias ? tuner.parameter(whole.first + 1) : Parameter{};
  const auto role = [&](size_t part) {
    const std::string& name = weight.parts[part].name;
    return std::tuple(tuning.frozen.contains(name), tuning.quantized.contains(name),
                      whole.has_bias && tuning.frozen.contains(bias.parts[part].name));
  };
  const auto ends_piece = [&](size_t part) {
    return part + 1 == weight.parts.size() || role(part + 1) != role(part) ||
           (std::get<1>(role(part)) && weight.parts[part].rows * layer.inputs % Nf4Block::elements != 0);
  };

  std::vector<LinearLayer::Piece> pieces;
  int64_t column = 0;
  for (size_t first = 0, last = 0; last < weight.parts.size(); ++last) {
    if (!ends_piece(last)) continue;
    Linear linear = whole;
    if (first == 0) {
      tuner.replace(whole.first, some_parts(weight, first, last + 1));
      if (whole.has_bias) tuner.replace(whole.first + 1, some_parts(bias, first, last + 1));
    } else {
      linear.first = tuner.add(some_parts(weight, first, last + 1));
      if (whole.has_bias) tuner.add(some_parts(bias, first, last + 1));
    }
    pieces.push_back({linear, {column, tuner.parameter(linear.first).shape.front()}});
    column += pieces.back().columns.count;
    first = last + 1;
  }
  return pieces;
}

}  // namespace

void LinearLayer::append_to(NodeList& list, std::optional<Recompute> rebuilt_from) const {
  const SharedLinear self = std::make_shared<LinearLayer>(*this);
  Node layer{{.reads = {x, added},
              .writes = {y},
              .call = [self](const Frame& f) { linear_forward(*self, f); },
              .flops = matmul_flops(inputs * outputs + (lora ? lora->expansion() : 0))},
             rebuilt_from,
             [self](Backward& b) { linear_backward(self, b); }};
  for (const Piece& piece : pieces) {
    layer.parameters.push_back(piece.linear.first);
    if (piece.linear.has_bias) layer.parameters.push_back(piece.linear.first + 1);
  }
  if (lora) lora->join(list, layer);
  list.nodes.push_back(std::move(layer));
}

LinearLayer LinearLayer::tuned(UnitTuner& tuner, NodeList& list) const {
  LinearLayer result = *this;
  Linear& first = result.pieces.front().linear;
  const int weight_index = tuner.unit.parameters[first.first];
  if (first.transposed) {
    result.pieces = pieces_for(*this, tuner);
  } else if (Parameter weight = tuner.parameter(first.first); weight.quantized) {
    // transformers turns a Conv1D into a linear layer before it quantises it.
    weight.shape = {outputs, inputs};
    tuner.replace(first.first, weight);
    first.transposed = true;
  }
  for (const Piece& piece : result.pieces) {
    Parameter weight = tuner.parameter(piece.linear.first);
    weight.is_only_multiplied = inputs % nf4_matrix_columns == 0;
    tuner.replace(piece.linear.first, weight);
  }
  // A family's own sites count from 0, so the highest bit keeps these apart from them.
  result.lora = LoraBranch::make(tuner, list, projections, x, 1U << 31 | weight_index);
  return result;
}

}  // namespace shardwise
