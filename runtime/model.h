// A model as the runtime sees it: parameters, inputs, and a chain of units with written-out backward passes.
// It sees no rank, collective, event or back end.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/layer_kernels.h"
#include "runtime/samples.h"
#include "runtime/tensor.h"

namespace shardwise {

// What an optimizer may treat differently. A table is an embedding, or the matrix that makes the logits.
enum class ParameterRole : uint8_t { matrix, table, vector };

struct Parameter {
  struct Part {
    std::string name{};
    int64_t rows = 0;
  };

  std::string name{};
  std::vector<int64_t> shape{};
  float mean = 0;  // of the normal distribution that a fresh model draws from
  float deviation = 0;
  int64_t zero_row = -1;      // a fresh model has zeros there
  std::vector<Part> parts{};  // if files hold it as several tensors, one below the other
  bool frozen = false;        // it is not trained
  bool quantized = false;     // a frozen one is stored in NF4. Its parts must then start at multiples of 64 elements
  bool is_table = false;
  int group = 0;  // for an optimizer with parameter groups

  int64_t elements() const;
  // The name of one of the tensors that files hold. Without parts, that is its own.
  const std::string& tensor_name(size_t part) const { return parts.empty() ? name : parts[part].name; }
  ParameterRole role() const {
    if (shape.size() < 2) return ParameterRole::vector;
    return is_table ? ParameterRole::table : ParameterRole::matrix;
  }
  bool decays() const { return role() != ParameterRole::vector; }
};

// One named tensor of a batch: [tokens, columns].
struct Input {
  std::string name{};
  DType type = DType::int32;
  int64_t columns = 1;
};

// Activation checkpointing: what a block's backward pass recomputes instead of keeping. Each level includes those
// before it.
enum class Recompute : uint8_t { none, activation, norms, products, block };

enum class Phase : uint8_t { evaluate, forward, backward };

// The memory of one pass over one micro-batch. A unit carves the same `saved` tensors in forward and backward.
struct Storage {
  Phase phase = Phase::forward;
  Recompute level = Recompute::none;
  DType type = DType::fp32;
  int64_t tokens = 0;
  Carver saved{};                // lives from forward to backward
  Carver scratch{};              // lives for this pass
  int64_t efficient_rows = 256;  // a matrix multiplication of fewer rows is bound by reading its weight
  int64_t tile_tokens = 0;  // with `tile_mlp`: a block may take so many tokens at a time, to need less scratch memory

  bool rebuilds(Recompute from) const { return level >= from; }
  // Where to take a tensor from that backward needs, and that is recomputed from level `from` on.
  Carver& home(Recompute from) { return phase == Phase::evaluate || rebuilds(from) ? scratch : saved; }
};

// The tokens of a micro-batch that have a target, in their order. Entries with no_target follow, up to a multiple of 8.
struct TargetList {
  Tensor tokens{};   // [entries, 1] int32
  Tensor targets{};  // likewise
  Tensor places{};   // [all tokens, 1] int32: each token's entry, or for one without a target the number of entries

  explicit operator bool() const { return static_cast<bool>(tokens); }
};

// The rows of a micro-batch lie end to end, unpadded.
struct MicroBatch {
  NamedTensors inputs{};
  Tensor positions{};                      // [tokens, 1] int32, from 0 in each row
  Tensor noise_keys{};                     // [tokens, 1] uint64, made of seed, sample and position
  std::span<const int32_t> row_offsets{};  // on the host
  TargetList target_list{};                // for Traits::targets; absent where it would be all tokens as they stand
  int64_t cached_tokens = 0;               // while text is generated: those of the row that earlier passes have taken
};

// While text is generated: one unit's keys and values of the tokens so far.
class KeyValueCache {
 public:
  virtual ~KeyValueCache() = default;
  // As LayerKernels::attend, for tokens that continue those of the earlier calls.
  virtual void attend(LayerKernels& kernels, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv,
                      const Attention& attention) = 0;
};

struct Pass {
  LayerKernels& kernels;
  MicroBatch batch{};
  Storage storage{};
  std::vector<Tensor> weights{};    // in the order of Unit::Traits::parameters
  std::vector<Tensor> gradients{};  // likewise, fp32; backward adds to them
  Tensor input{};                   // the unit before's output
  Tensor output{};                  // forward only
  Tensor output_gradient{};         // backward only
  Tensor input_gradient{};          // backward only
  ExactSum* loss = nullptr;         // the last unit adds its targets' losses here
  float loss_weight = 0;            // the last unit differentiates loss_weight x that sum
  KeyValueCache* cache = nullptr;
  std::vector<bool> unwritten{};  // by parameter, with Traits::overwrites_gradients: the gradient holds nothing yet

  // Whether to add to a parameter's gradient. If not, the caller must overwrite all of it.
  bool accumulates(size_t parameter) {
    if (parameter >= unwritten.size() || !unwritten[parameter]) return true;
    unwritten[parameter] = false;
    return false;
  }

  Dropout dropout(float probability, uint32_t site) const {
    return {storage.phase == Phase::evaluate ? 0 : probability, site, batch.noise_keys};
  }
};

// A part of a model whose weights are gathered, and whose gradients are reduced, together, as in FSDP. A pass never
// gets an empty micro-batch. In training the last unit gets only backward(), and runs both directions there.
class Unit {
 public:
  struct Traits {
    std::string name{};
    std::vector<int> parameters{};  // indices into the model's; a tied weight stands in two units
    int64_t output_width = 0;       // the last unit's are its predictions: fp32, and made only in an evaluation
    bool is_block = false;          // blocks are what recompute levels are counted by
    bool backward_reads_weights = true;
    int64_t logits = 0;  // floats for each token that pass through a smaller buffer, and so cost more than it shows
    // Backward asks Pass::accumulates before it writes the gradient of any matrix, so those need not be cleared first.
    bool overwrites_gradients = false;
    // This unit sees its last parameter, and that one's gradient, with rows of zeros added up to a multiple of this.
    // The gradient of those rows must stay zero. They are in no file.
    int64_t last_parameter_rows_multiple = 1;
    // For the last unit: the int32 input that MicroBatch::target_list is made from.
    std::string targets{};
    // Backward passes over the gradients that are absent: those of frozen parameters, and Pass::input_gradient where
    // no earlier unit is trained. Without this, the unit is given scratch memory for them.
    bool skips_absent_gradients = false;
  };

  explicit Unit(Traits traits) : traits_(std::move(traits)) {}
  virtual ~Unit() = default;

  const Traits& traits() const { return traits_; }

  // Takes the same tensors from `storage` as a pass would, so that the storage can be sized. Fewer tokens never need
  // more.
  virtual void lay_out(Storage& storage) const = 0;
  virtual double flops_per_token(Phase phase, Recompute level, int64_t row_length) const = 0;
  virtual void forward(Pass& pass) const = 0;
  virtual void backward(Pass& pass) const = 0;

 private:
  Traits traits_;
};

// What sets one of a model's attention layers apart from the others, other than its scale.
struct AttentionKind {
  int64_t heads = 1;
  int64_t group = 1;
  int64_t head_size = 0;
  int64_t window = 0;
  bool causal = true;
  bool has_dropout = false;

  bool operator==(const AttentionKind&) const = default;
};

struct Model {
  std::vector<Parameter> parameters{};
  std::vector<Input> inputs{};
  std::vector<std::shared_ptr<const Unit>> units{};
  int64_t head_size = 0;  // of its attention, if any
  int64_t heads = 1;
  int64_t head_group = 1;                        // query heads to a key head
  int64_t short_context = 0;                     // Rotation::short_context, which a key-value cache does not outlast
  std::vector<AttentionKind> attention_kinds{};  // those of its unit graphs, once each

  int add_parameter(Parameter parameter);
  int64_t parameter_count() const;
  int64_t trained_parameter_count() const;
  int block_count() const;
};

}  // namespace shardwise
