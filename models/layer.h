// A layer of your own for a UnitGraph. The graph gives it its memory and decides when to recompute it, as it does for
// the built-in layers.
#pragma once

#include <any>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

// A value is a dense matrix of [tokens x rows_per_token, width]. The built-in layers take only values of the model's
// type with one row for each token. A value of integers has no gradient.
struct ValueShape {
  int64_t width = 0;
  std::optional<DType> type{};  // by default the model's
  int64_t rows_per_token = 1;
  int64_t fixed_rows = 0;    // Only for scratch: if it is not 0, there are this many rows for any number of tokens.
  bool is_expanded = false;  // The graph sets this. With shared prefixes, the value still has rows for all tokens.

  int64_t rows_for(int64_t tokens) const { return fixed_rows > 0 ? fixed_rows : tokens * rows_per_token; }
};

class Layer {
 public:
  struct Traits {
    ValueShape output{};
    std::vector<Parameter> parameters{};  // Their names are put after those of the graph and the layer.
    std::vector<ValueShape> saved{};      // Forward writes these values, and backward reads them.
    std::vector<ValueShape> scratch{};    // These values last for one call.
    std::vector<LossTerm> terms{};        // that forward adds to, with Pass::add_to_term
    bool backward_reads_inputs = true;
    // True if a token's output depends only on that token's inputs, and not on Pass::batch. `tile_mlp` needs this.
    bool is_token_wise = false;
    Recompute recomputed_from = Recompute::block;  // From this level on, backward calls forward again.
    double flops_per_token = 0;                    // of forward, for the planner
    // True if a token's output depends only on its inputs and on those before it in its row. `share_prefixes` needs
    // this, or is_token_wise.
    bool is_causal = false;
  };

  // The tensors of one call, each list in the order in which it was declared.
  struct Call {
    Pass& pass;
    std::vector<Tensor> inputs{};
    std::vector<Tensor> weights{};
    std::vector<Tensor> saved{};
    std::vector<Tensor> scratch{};

    // Forward only.
    Tensor output{};
    // While text is generated, the layer keeps here what it needs of earlier tokens. Otherwise it is null.
    std::any* state = nullptr;

    // Backward only. It overwrites the inputs' gradients, adds to those of the weights, and skips any that is absent.
    Tensor output_gradient{};
    std::vector<Tensor> input_gradients{};
    std::vector<Tensor> weight_gradients{};  // fp32
  };

  virtual ~Layer() = default;

  virtual Traits traits(const std::vector<ValueShape>& inputs) const = 0;
  virtual void forward(const Call& call) const = 0;
  virtual void backward(const Call& call) const = 0;
};

}  // namespace shardwise
