// A short training run of a tiny model on thread ranks, and the comparisons between two of them.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "runtime/tuning.h"
#include "sharding/optimizer/adamw.h"
#include "sharding/planner/planner.h"
#include "sharding/training/training.h"

namespace shardwise {

struct TokenRows final : Samples {
  // `rows` of 1 to `longest` tokens, a fifth of them without a target.
  TokenRows(int64_t rows, int64_t longest, uint32_t seed);

  int64_t count() const override { return std::ssize(ids); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  std::vector<std::vector<int32_t>> ids;
  std::vector<std::vector<int32_t>> targets;
};

// Odd sizes, large weights, and deep enough that stage 3 gathers some blocks twice.
Gpt2Config tiny_gpt2(float dropout = 0, int64_t blocks = 4);

// The same sizes, with grouped-query attention, QK-norm, biases and a sliding window in the first block.
DecoderConfig tiny_llama(float dropout = 0, int64_t blocks = 4);

// Qwen3.5 with 5 experts, a shared expert and the load-balancing loss. Blocks of DeltaNet and of attention alternate.
Model tiny_hybrid(int64_t blocks = 3, const Json& changes = Json::object());

struct Result {
  std::vector<double> losses;  // of the steps, then of the evaluation
  std::vector<double> norms;
  std::vector<double> terms;  // of each step
  std::vector<bool> skipped;
  std::vector<double> loss_scales;
  std::vector<float> weights;                     // all master weights, in the model's order; zeros for frozen ones
  std::vector<std::vector<float>> saved_weights;  // likewise, at each save
  Traffic traffic;                                // of a step, on rank 0
  int64_t bytes_leaving_host = 0;                 // in a step, from all ranks beside rank 0
  int64_t optimizer_launches = 0;

  bool same_bits(const Result& other) const;
};

struct Trial {
  explicit Trial(const Gpt2Config& config = tiny_gpt2());
  explicit Trial(const DecoderConfig& config);
  explicit Trial(Model its_model);
  Trial(Model its_model, int64_t longest_row);  // with rows of tokens

  // Keeps the global batch, and takes the accumulation from it.
  Trial& on(int rank_count, int stage, int64_t micro_batch, int64_t batch = 12);
  // Its adapters start away from zero, so that A has a gradient from the first step on.
  Trial& tune(const Tuning& tuning);
  Job job(int rank = 0, Mode mode = Mode::train) const;
  Hosts hosts() const;
  Result run() const;
  std::string describe() const;

  std::shared_ptr<const Model> model;
  Strategy strategy;
  int ranks = 1;
  std::string host_names = "a";  // a letter for each rank, repeated if there are more ranks
  int threads = 1;
  int64_t save_steps = 0;
  TrainingSettings settings;
  std::shared_ptr<const Optimizer> optimizer = make_adamw({.epsilon = 1e-5, .weight_decay = 0.1});
  std::shared_ptr<const Samples> samples;  // the whole run
  std::shared_ptr<const Samples> held_out;
  WeightSource source;
  std::function<void(Programs&, const Job&)> tamper = [](Programs&, const Job&) {};
};

// How many seeded cases a property test draws: all, or with TEST_DRAWS=few the first of them, for sanitizers' sake.
// A test that passes the size of a grid should order its cells so that the first ones reach the most code.
int draws(int all, int one_in = 4);

// A seeded draw of stage, ranks, hosts, groups, micro-batch, wave, fusion, offloads and their tiers, recompute levels,
// tiles, slice, the kind of saves and threads.
void draw_strategy(Trial& trial, std::mt19937& random);

// Makes a run two steps of six to nine waves, which is enough for a loop. The last may be short.
void draw_many_waves(Trial& trial, std::mt19937& random);

// State in fp32, master weights and gradients in bf16, or all of it in bf16, for `kind` 0, 1 and 2.
void set_state_types(Strategy& strategy, uint32_t kind);

// A seeded draw of frozen tensors, of those that are quantised, and of adapters. Something is always trained.
Tuning draw_tuning(const Model& model, std::mt19937& random);

// For each op, whether streams and waits put it after op `first` of the same run.
std::vector<bool> ordered_after(const Program& program, int first);

// Takes away all overlap: every op waits for the one before it.
void run_serially(Program& program);

struct Wait {
  int consumer, producer;
  std::string description;
};
// All but those that the launching thread makes redundant, by reading a step's result before it launches the next.
std::vector<Wait> necessary_waits(const Program& program);

void check_agreement(const Result& result, const Result& expected, DType type = DType::fp32);

}  // namespace shardwise
