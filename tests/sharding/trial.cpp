#include "sharding/trial.h"

#include <fmt/format.h>

#include <cstring>
#include <future>

#include "models/families/table.h"
#include "models/tuning/tuned_weights.h"
#include "runtime/io/file.h"
#include "sharding/memory_disk.h"
#include "sharding/thread_ranks.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

constexpr int32_t vocabulary = 53;
constexpr int64_t context = 35;

template <class Value>
bool equal_bytes(const std::vector<Value>& one, const std::vector<Value>& other) {
  return std::ranges::equal(std::as_bytes(std::span(one)), std::as_bytes(std::span(other)));
}

// Reads the state as a checkpoint's writer would: in the background where the job allows that.
class StateCopy final : public PendingSave {
 public:
  StateCopy(Engine& engine, StateSink sink)
      : done_(std::async(engine.job().strategy.save_in_background ? std::launch::async : std::launch::deferred,
                         engine.state_reader(), std::move(sink))) {}

  bool is_busy() const override { return true; }  // so that steps go on over it until the next save
  bool advance() override {
    done_.get();
    return true;
  }

 private:
  std::future<void> done_;
};

}  // namespace

TokenRows::TokenRows(int64_t rows, int64_t longest, uint32_t seed) : ids(rows), targets(rows) {
  std::mt19937 random(seed);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t left = 1 + static_cast<int64_t>(random() % longest); left > 0; --left) {
      ids[row].push_back(static_cast<int32_t>(random() % vocabulary));
      targets[row].push_back(left > 1 && random() % 5 == 0 ? no_target : (ids[row].back() * 7 + 1) % vocabulary);
    }
  }
}

SampleShape TokenRows::shape(int64_t index) const {
  const int64_t masked = std::ranges::count(targets[index], no_target);
  return {std::ssize(ids[index]), std::ssize(ids[index]) - masked, masked};
}

void TokenRows::read(int64_t index, const NamedTensors& inputs) const {
  std::ranges::copy(ids[index], inputs["input_ids"].row<int32_t>());
  std::ranges::copy(targets[index], inputs["targets"].row<int32_t>());
}

Gpt2Config tiny_gpt2(float dropout, int64_t blocks) {
  return {.vocabulary = vocabulary,
          .context = context,
          .width = 18,
          .inner_width = 41,
          .blocks = blocks,
          .heads = 2,
          .embedding_dropout = dropout,
          .attention_dropout = dropout,
          .residual_dropout = dropout,
          .initial_deviation = 0.25F};
}

DecoderConfig tiny_llama(float dropout, int64_t blocks) {
  std::vector<int64_t> windows(blocks);
  windows.front() = 5;
  return {.vocabulary = vocabulary,
          .context = context,
          .width = 18,
          .inner_width = 41,
          .heads = 4,
          .key_heads = 2,
          .head_size = 6,
          .windows = windows,
          .rotation = {{1, 0.1F, 0.01F}},
          .qkv_bias = true,
          .head_norms = true,
          .attention_dropout = dropout,
          .initial_deviation = 0.25F};
}

// With the usual epsilon, the gated norm of an output near 0 would magnify rounding errors a thousand times.
Model tiny_hybrid(int64_t blocks, const Json& changes) {
  Json keys = Json::parse(R"({
    "model_type": "qwen3_5_moe", "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
    "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 5,
    "linear_value_head_dim": 7, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 6,
    "shared_expert_intermediate_size": 9, "output_router_logits": true, "router_aux_loss_coef": 0.3,
    "rms_norm_eps": 0.02, "attention_dropout": 0.1, "initializer_range": 0.25})");
  keys.update({{"vocab_size", vocabulary}, {"num_hidden_layers", blocks}});
  keys.update(changes);
  ModelOverrides overrides;
  for (const auto& item : keys.items()) overrides[item.key()] = {item.value(), "a test"};
  return describe_model(std::nullopt, overrides).model;
}

bool Result::same_bits(const Result& other) const {
  return equal_bytes(losses, other.losses) && equal_bytes(norms, other.norms) && equal_bytes(weights, other.weights);
}

Trial::Trial(const Gpt2Config& config) : Trial(make_gpt2(config), config.context) {}
Trial::Trial(const DecoderConfig& config) : Trial(make_llama(config), config.context) {}

Trial::Trial(Model its_model, int64_t longest_row) : Trial(std::move(its_model)) {
  strategy.batch.sequence_length = longest_row;
  samples = std::make_shared<TokenRows>(36, longest_row, 1);
  held_out = std::make_shared<TokenRows>(5, longest_row, 2);
}

Trial::Trial(Model its_model)
    : model(std::make_shared<Model>(std::move(its_model))),
      strategy{.batch = {.micro_batch = 12}, .recompute = std::vector(model->block_count(), Recompute::none)},
      settings{.schedule = {.peak = 5e-3}},
      source(fresh_weights(*model, 5)) {}

Trial& Trial::on(int rank_count, int stage, int64_t micro_batch, int64_t batch) {
  ranks = rank_count;
  strategy.stage = stage;
  strategy.batch.micro_batch = micro_batch;
  strategy.batch.accumulation = batch / (ranks * micro_batch);
  return *this;
}

Trial& Trial::tune(const Tuning& tuning) {
  const std::shared_ptr<const Model> plain = std::exchange(model, std::make_shared<Model>(tuned(*model, tuning)));
  TensorSources ups;
  for (const Projection& projection : projections_of(*plain)) {
    ups[projection.lora_b()] = [](int64_t first, std::span<float> values) {
      for (float& value : values) value = 0.1F * std::sin(static_cast<float>(first++));
    };
  }
  const TensorSources tensors = with_adapters(*plain, tuning, by_tensor(plain->parameters, source), ups, /*seed=*/1);
  // The plain model's source points into it.
  source = [plain, all = tuned_weights(*plain, *model, tensors)](
               int parameter, int64_t first, std::span<float> values) { all(parameter, first, values); };
  return *this;
}

Job Trial::job(int rank, Mode mode) const {
  return {*model,
          strategy,
          {mode == Mode::train ? optimizer : nullptr, rank, ranks,
           test_workspace_bytes(kernel_needs(*model, strategy), threads), hosts()}};
}

Hosts Trial::hosts() const {
  std::vector<uint64_t> labels(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    labels[rank] = static_cast<unsigned char>(host_names[rank % host_names.size()]);
  return Hosts(labels);
}

Result Trial::run() const {
  Result result;
  std::vector<double> evaluations;
  std::vector<int64_t> starts{0};  // of each parameter, among all weights
  for (const Parameter& parameter : model->parameters) starts.push_back(starts.back() + parameter.elements());
  const auto into = [&](std::vector<float>& all) -> WeightSink {
    return [&](int parameter, int64_t element, std::span<const float> values) {
      std::ranges::copy(values, all.begin() + starts[parameter] + element);
    };
  };
  for (const Parameter& parameter : model->parameters)
    result.weights.insert(result.weights.end(), parameter.elements(), parameter.frozen ? 0 : NAN);
  if (save_steps > 0) result.saved_weights.assign(samples->count() / job().batch_size() / save_steps, result.weights);
  const LoopHooks recorder{
      .on_step =
          [&](const StepReport& report) {
            result.losses.push_back(report.outcome.loss);
            result.norms.push_back(report.outcome.gradient_norm);
            std::ranges::copy(report.outcome.terms, std::back_inserter(result.terms));
            result.skipped.push_back(report.outcome.skipped);
            result.loss_scales.push_back(report.loss_scale);
          },
      .on_evaluation = [&](int64_t, const Outcome& outcome) { evaluations.push_back(outcome.loss); }};
  on_ranks(
      ranks,
      [&](Communicator& communicator) {
        const bool first = communicator.rank() == 0;
        const Job own = job(communicator.rank());
        Programs programs = compile(own);
        tamper(programs, own);
        const auto device = make_test_device(threads);
        MemoryDisk disk(programs.forecast().memory[Space::disk].arena_bytes);
        Engine engine(own, std::move(programs), *device, communicator, &disk);
        engine.load(source);
        SavePolicy policy{.save_steps = save_steps};
        if (save_steps > 0) {
          policy.save = [&](const TrainingState& state) {
            std::vector<float>& all = result.saved_weights.at(state.step / save_steps - 1);
            return std::make_unique<StateCopy>(engine, [&](std::string_view name, int parameter, int64_t element,
                                                           const Tensor& values) {
              if (name == master_state)
                widen(std::span(all).subspan(starts[parameter] + element, values.columns), values.data, values.type);
            });
          };
        }
        const TrainingTotals totals =
            run_training_loop(engine, *samples, held_out.get(), settings, first ? recorder : LoopHooks{}, policy);
        engine.save(into(result.weights));
        const int64_t leaving =
            all_reduce_sum(communicator, own.hosts.of(own.rank) == 0 ? totals.traffic.bytes_leaving : 0);
        if (!first) return;
        result.bytes_leaving_host = leaving;
        result.traffic = totals.traffic;
        result.optimizer_launches = device->optimizer_launches() / totals.steps;
      },
      hosts());
  if (!evaluations.empty()) result.losses.push_back(evaluations.back());
  return result;
}

std::string Trial::describe() const {
  std::string levels;
  for (const Recompute level : strategy.recompute) levels += std::to_string(static_cast<int>(level));
  return fmt::format(
      "{} ranks x {} threads on {}, stage {} in groups of {}, {}, {} x {} in waves of {}, fusion {}, offload {}/{}/{}, "
      "levels {}, slice {}, "
      "shares {}:{}/{}:{}, state in {}/{}, tiles of {}, background {}",
      ranks, threads, host_names, strategy.stage, strategy.shard_ranks, name_of(strategy.precision.type),
      strategy.batch.micro_batch, strategy.batch.accumulation, strategy.batch.wave, strategy.tensor_fusion,
      strategy.offload.optimizer, strategy.offload.parameters, strategy.offload.activations, levels, strategy.slice,
      strategy.offload.optimizer_shares.offloaded, strategy.offload.optimizer_shares.on_disk,
      strategy.offload.parameter_shares.offloaded, strategy.offload.parameter_shares.on_disk,
      name_of(strategy.precision.master_type), name_of(strategy.precision.moment_type), strategy.tile_tokens,
      strategy.save_in_background);
}

int draws(int all, int one_in) {
  return environment("TEST_DRAWS") == "few" ? static_cast<int>(divide_up(all, one_in)) : all;
}

void draw_strategy(Trial& trial, std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int>(random() % limit); };
  const int ranks = 1 + below(4);
  int micro_batch = 1 + below(3);
  if (12 % (ranks * micro_batch) != 0) micro_batch = 1;
  trial.on(ranks, std::min(3, below(5)), micro_batch);
  trial.threads = 1 + below(2);
  Strategy& strategy = trial.strategy;
  strategy.batch.wave = 1 + below(strategy.batch.accumulation);
  strategy.tensor_fusion = below(4) > 0;
  strategy.offload.optimizer = below(2) == 0;
  strategy.offload.parameters = below(2) == 0 && strategy.stage == 3;
  strategy.offload.activations = below(2) == 0;
  for (Recompute& level : strategy.recompute) level = static_cast<Recompute>(below(5));
  strategy.slice = below(2) == 0 ? 320 : Strategy{}.slice;
  constexpr std::array shares{OffloadShares{1, 0},   OffloadShares{1, 0},   OffloadShares{1, 1},
                              OffloadShares{1, 0.5}, OffloadShares{0.6, 0}, OffloadShares{0.7, 0.3}};
  strategy.offload.optimizer_shares = shares.at(below(shares.size()));
  strategy.offload.parameter_shares = shares.at(below(shares.size()));
  strategy.tile_tokens = below(3) == 0 ? 1 + below(24) : 0;
  strategy.save_in_background = below(2) == 0;
  std::mt19937 apart(random);
  trial.host_names = std::array{"a", "a", "aabb", "aaab", "abb", "ab"}.at(apart() % 6);
  strategy.shard_ranks = std::array{0, 0, 1, 2}.at(apart() % 4);
}

void draw_many_waves(Trial& trial, std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  Strategy& strategy = trial.strategy;
  strategy.batch.micro_batch = 1;
  strategy.batch.wave = 1 + below(2);
  strategy.batch.accumulation = (6 + below(4)) * strategy.batch.wave;
  strategy.batch.accumulation += below(strategy.batch.wave);
  trial.samples = std::make_shared<TokenRows>(2 * strategy.batch_size(trial.ranks), strategy.batch.sequence_length, 1);
}

void set_state_types(Strategy& strategy, uint32_t kind) {
  strategy.precision.master_type = kind > 0 ? DType::bf16 : DType::fp32;
  strategy.precision.moment_type = kind > 1 ? DType::bf16 : DType::fp32;
}

Tuning draw_tuning(const Model& model, std::mt19937& random) {
  const auto chance = [&](uint32_t in_ten) { return random() % 10 < in_ten; };
  const std::vector<Parameter> tensors = tensors_of(model.parameters);
  Tuning tuning{.lora = {1 + static_cast<int64_t>(random() % 5), 3, chance(5) ? 0.2 : 0}};
  // Often the lower units are frozen altogether.
  const size_t lowest = chance(5) ? random() % tensors.size() : 0;
  const uint32_t frozen = chance(5) ? 10 : 5;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (index < lowest || chance(frozen)) tuning.frozen.insert(tensors[index].name);
  }
  const uint32_t adapted = 5 * (random() % 3);
  const uint32_t quantized = 5 * (random() % 3);
  for (const Projection& projection : projections_of(model)) {
    if (!tuning.frozen.contains(projection.weight())) continue;
    if (chance(quantized)) tuning.quantized.insert(projection.weight());
    const auto place = std::ranges::find(tensors, projection.weight(), &Parameter::name) - tensors.begin();
    if (chance(adapted) && place >= static_cast<int64_t>(lowest)) tuning.adapted.insert(projection.name);
  }
  if (tuning.adapted.empty() && tuning.frozen.size() == tensors.size()) {
    const std::string& name = tensors[random() % tensors.size()].name;
    tuning.frozen.erase(name);
    tuning.quantized.erase(name);
  }
  return tuning;
}

std::vector<bool> ordered_after(const Program& program, int first) {
  std::vector<bool> follows(program.plan.ops.size());
  std::array<bool, stream_count> stream_follows{};
  for (int op = first; op < std::ssize(follows); ++op) {
    bool& after = stream_follows[index_of(program.plan.ops[op].stream)];
    after = after || op == first || std::ranges::any_of(program.waits[op], [&](int other) { return follows[other]; });
    follows[op] = after;
  }
  return follows;
}

void run_serially(Program& program) {
  const int count = static_cast<int>(program.waits.size());
  for (int op = 0; op < count; ++op) program.waits[op] = {(op + count - 1) % count};
  if (const Loop& loop = program.plan.loop; loop.laps > 1) program.waits[loop.first_op].push_back(loop.end_op - 1);
}

std::vector<Wait> necessary_waits(const Program& program) {
  std::vector<Wait> waits;
  const std::vector<Op>& ops = program.plan.ops;
  for (int consumer = 0; consumer < std::ssize(ops); ++consumer) {
    for (const int producer : program.waits[consumer]) {
      if (producer > consumer && ordered_after(program, producer)[program.plan.result_op]) continue;
      waits.push_back({consumer, producer, '"' + ops[consumer].name + "\" waits for \"" + ops[producer].name + '"'});
    }
  }
  return waits;
}

void check_agreement(const Result& result, const Result& expected, DType type) {
  REQUIRE(result.norms.size() == expected.norms.size());
  CHECK(result.skipped == expected.skipped);
  const bool exact = type == DType::fp32;
  CHECK(largest_difference(result.losses, expected.losses) < (exact ? 2e-5 : 1e-2));
  for (size_t step = 0; step < result.norms.size(); ++step) {
    CHECK(std::abs(result.norms[step] - expected.norms[step]) <= (exact ? 1e-4 : 2e-2) * expected.norms[step]);
  }
  if (exact) {
    CHECK(largest_difference(result.weights, expected.weights) < 1e-4);
    return;
  }
  // Adam turns a tiny gradient's rounding into a whole step, so single weights may differ; few do.
  double total = 0;
  for (size_t i = 0; i < result.weights.size(); ++i) total += std::abs(result.weights[i] - expected.weights[i]);
  CHECK(total / static_cast<double>(result.weights.size()) < 2e-4);
}

}  // namespace shardwise
