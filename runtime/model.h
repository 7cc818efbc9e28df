// A model as the runtime sees it: parameters, inputs, and a chain of units with written-out backward passes.
// It sees no rank, collective, event or back end.
#pragma once

#include <any>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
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
  // If it is quantised, a pass gets its Nf4Blocks as a row of bytes, and dequantises a part at a time.
  bool stays_packed = false;
  bool is_only_multiplied = false;         // Then it also stays packed wherever Storage::multiplies_nf4 holds.
  float (*from_uniform)(float) = nullptr;  // If set, a fresh value is this function of a draw from (0, 1].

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
  int64_t tile_tokens = 0;  // with `tile_mlp`: a block may take this many tokens at a time, to need less scratch memory
  int64_t most_tokens = 0;  // that any micro-batch of the run has. The buffers between units have room for so many
  int64_t longest_row = 0;  // of the run
  bool multiplies_nf4 = false;  // The kernels take MatmulOptions::b_in_nf4.

  // With shared prefixes, `tokens` counts only the distinct tokens, and this counts all. Otherwise it is 0.
  int64_t expanded_tokens = 0;
  // In the last block: the entries of MicroBatch::read, if the unit need compute its output only for those. Otherwise
  // 0.
  int64_t read_tokens = 0;

  // A unit that allocates device memory by itself states the bytes here in lay_out(), so that the plan counts them.
  int64_t outside_saved = 0;
  int64_t outside_scratch = 0;

  int64_t all_tokens() const { return expanded_tokens > 0 ? expanded_tokens : tokens; }
  bool rebuilds(Recompute from) const { return level >= from; }
  // Where to take a tensor from that backward needs, and that is recomputed from level `from` on.
  Carver& home(Recompute from) { return phase == Phase::evaluate || rebuilds(from) ? scratch : saved; }
};

// A micro-batch whose rows start alike, as a tree. Tokens that have the same tokens before them, and the same id, are
// one distinct token. Those are numbered in the order in which they first occur, and the tensors between units have a
// row for each. Every tensor here is one column of int32.
struct PrefixTree {
  explicit operator bool() const { return static_cast<bool>(nodes); }

  Tensor nodes{};          // by token: its distinct token
  Tensor firsts{};         // by distinct token: the token at which it first occurs
  RowSums copies{};        // for each distinct token: all the tokens that it stands for
  RowSums first_copies{};  // for each token: its distinct token if that first occurs there, and otherwise none
  Tensor ids{};            // by distinct token
  Tensor positions{};      // by distinct token
  Tensor repeats{};        // by row: its leading tokens that an earlier row has
  std::span<const int32_t> row_offsets{};  // On the host: the distinct tokens that first occur in each row.
};

// The rows of the last block's output that the head reads, such as the tokens that have a target. A list of them is
// padded with entries that repeat the output's last row. Every tensor here is one column of int32.
struct ReadRows {
  explicit operator bool() const { return static_cast<bool>(rows); }

  Tensor rows{};         // by entry
  RowSums to_entries{};  // for each entry its row, and for padding none
  RowSums to_rows{};     // for each row its entry, if it has one
  Tensor unread{};       // by row of the micro-batch, as Attention::unread
};

// The counts on which the size of a micro-batch's inputs depends.
struct MicroBatchSize {
  int64_t tokens = 0;
  int64_t rows = 0;
  int64_t distinct = 0;  // tokens, if it is a PrefixTree
  // The tokens without a target. It is unknown while a buffer is sized for any micro-batch.
  std::optional<int64_t> masked{};
  int64_t repeated_targets = 0;  // tokens that have the same target as the first copy of their distinct token
};

// The rows of a micro-batch lie end to end, unpadded.
struct MicroBatch {
  NamedTensors inputs{};
  Tensor positions{};   // [tokens, 1] int32, from 0 in each row
  Tensor noise_keys{};  // [tokens, 1] uint64, made of the seed, the sample and the token's place in it
  std::span<const int32_t> row_offsets{};  // On the host. Row r is the tokens from [r] up to [r + 1].
  std::span<const int32_t> sample_rows{};  // On the host. Sample s is the rows from [s] up to [s + 1].
  std::vector<Tensor> prepared{};          // what Head::prepare has derived from the inputs
  int64_t cached_tokens = 0;               // While text is generated: the tokens that earlier passes have seen.
  // On the host: each sample's place in the run. The first tells this micro-batch from the others of its wave.
  std::span<const int64_t> samples{};
  uint64_t noise_key = 0;                    // from which `noise_keys` derive
  std::span<const int32_t> masked_before{};  // On the host: the tokens without a target before each sample, and in all.
  PrefixTree prefixes{};                     // absent unless the rows share their starts
  ReadRows read{};  // absent unless the head reads few enough tokens for the last block to skip the others
};

// What a term's sum over a step is divided by. `second_term` is for a loss whose divisor only the passes know: the
// first term is then divided by the sum of the second, and no other term may have a weight.
enum class Divisor : uint8_t { targets, tokens, rows, samples, second_term };

// The loss is the sum of weight x mean over a model's terms. A term of weight 0 is only a metric.
struct LossTerm {
  std::string name{};
  Divisor divisor = Divisor::targets;
  double weight = 1;

  bool operator==(const LossTerm&) const = default;
};

// A term as a pass sees it.
struct TermSum {
  std::string_view name{};
  ExactSum* sum = nullptr;  // null in a backward pass that only repeats its forward pass
  float gradient = 0;       // d(loss x loss scale) / d(each value that is added to the sum)
};

struct Pass {
  LayerKernels& kernels;
  MicroBatch batch{};
  Storage storage{};
  std::vector<Tensor> weights{};  // in the order of Unit::Traits::parameters
  // In the same order, and fp32. Backward adds to them. That of a frozen parameter is absent.
  std::vector<Tensor> gradients{};
  Tensor input{};                // the output of the unit before
  Tensor output{};               // forward only
  Tensor output_gradient{};      // backward only
  Tensor input_gradient{};       // backward only, and absent if no earlier unit is trained
  ExactSum* loss = nullptr;      // short for terms[0].sum
  float loss_weight = 0;         // short for terms[0].gradient
  std::vector<TermSum> terms{};  // in the order of Model::terms
  // While text is generated: what the unit's layers keep from one pass to the next, each under a number of its own.
  std::map<int, std::any>* generation_states = nullptr;
  std::vector<bool> unwritten{};  // By parameter, with Traits::overwrites_gradients: its gradient holds nothing yet.
  // [tokens, Model::shared_width] fp32. Any unit may write it going forward, and read it until the micro-batch is done.
  Tensor shared{};
  bool drops = true;  // as in Model

  void set_terms(std::vector<TermSum> all) {
    terms = std::move(all);
    loss = terms.front().sum;
    loss_weight = terms.front().gradient;
  }
  const TermSum& term(std::string_view name) const;
  // Adds dense fp32 values to a term. Any unit may do so. A forward pass that is recomputed adds nothing again.
  void add_to_term(std::string_view name, const Tensor& values) const;

  // Whether to add to a parameter's gradient. If not, the caller must overwrite all of it.
  bool accumulates(size_t parameter) {
    if (parameter >= unwritten.size() || !unwritten[parameter]) return true;
    unwritten[parameter] = false;
    return false;
  }

  Dropout dropout(float probability, uint32_t site) const {
    return {storage.phase == Phase::evaluate || !drops ? 0 : probability, site, batch.noise_keys};
  }
};

// The shape of an attention layer, by which a back end chooses its kernel and sizes its workspace.
struct AttentionKind {
  int64_t heads = 1;
  int64_t group = 1;  // query heads for each key head
  int64_t head_size = 0;
  int64_t window = 0;
  bool causal = true;
  bool has_dropout = false;

  bool operator==(const AttentionKind&) const = default;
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
    // Backward asks Pass::accumulates before it writes the gradient of any matrix, so those need not be cleared first.
    bool overwrites_gradients = false;
    // Backward checks for gradients that are absent. A run that would give any other unit an absent one is refused.
    bool skips_absent_gradients = false;
    std::vector<AttentionKind> attention{};  // the layers of attention that it runs
    int64_t short_context = 0;               // Rotation::short_context, if its RoPE has one
    bool has_experts = false;
    int64_t delta_head_size = 0;  // the largest of its layers of DeltaNet, if it has any
    bool has_dropout = false;
    // It is causal, reads no input of a token but its id, and can run on a PrefixTree.
    bool takes_prefix_trees = false;
  };

  explicit Unit(Traits traits) : traits_(std::move(traits)) {}
  virtual ~Unit() = default;

  const Traits& traits() const { return traits_; }

  // Takes the same tensors from `storage` as a pass would, so that the storage can be sized. Fewer tokens never need
  // more.
  virtual void lay_out(Storage& storage) const = 0;
  virtual double flops_per_token(Phase phase, Recompute level, int64_t row_length) const = 0;
  // The rows of its matrix multiplications for each token, as a harmonic mean by their FLOPs. An expert sees only some.
  virtual double matmul_rows_per_token(Phase /*phase*/, Recompute /*level*/) const { return 1; }
  virtual void forward(Pass& pass) const = 0;
  virtual void backward(Pass& pass) const = 0;

 private:
  Traits traits_;
};

class Objective;

struct Model {
  std::vector<Parameter> parameters{};
  std::vector<Input> inputs{};
  std::vector<std::shared_ptr<const Unit>> units{};
  // A short way to state the attention of hand-written units, in place of Unit::Traits::attention.
  int64_t head_size = 0;
  int64_t heads = 1;
  int64_t head_group = 1;
  std::vector<LossTerm> terms{{"loss"}};         // A step is skipped if the divisor of the first is 0.
  std::shared_ptr<const Objective> objective{};  // null if the last unit was added by hand
  int64_t shared_width = 0;                      // of Pass::shared
  bool drops = true;                             // False switches off every dropout.

  int add_parameter(Parameter parameter);
  // Several units may declare the same term.
  void add_term(const LossTerm& term);
  // Ends the model: appends the objective's inputs, terms and head.
  void set_objective(std::shared_ptr<const Objective> its_objective);

  int64_t parameter_count() const;
  int64_t trained_parameter_count() const;
  int block_count() const;
  // The kinds of attention in all units, each once.
  std::vector<AttentionKind> attention_kinds() const;
  // The most heads, the largest group and the largest head size among those. The head size is 0 without attention.
  AttentionKind largest_attention() const;
  int64_t short_context() const;
};

}  // namespace shardwise
