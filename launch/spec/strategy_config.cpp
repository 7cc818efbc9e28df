#include "launch/spec/strategy_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "launch/config/keys.h"
#include "launch/spec/offload_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/tuning.h"
#include "sharding/packing.h"

namespace shardwise {
namespace {

// `known` is what the user fixed beside the total: a micro-batch, an accumulation count, or nothing.
[[noreturn]] void reject_indivisible(const BatchSettings& batch, int64_t ranks, int64_t known,
                                     const std::string& known_name) {
  const int64_t total = *batch.total;
  const int64_t unit = ranks * known;
  std::vector<std::string> rank_counts;
  for (int64_t count = 1; count <= std::max<int64_t>(8, 2 * ranks); ++count) {
    if (total % (count * known) == 0) rank_counts.push_back(std::to_string(count));
  }
  std::vector<std::string> totals{std::to_string(round_up(total, unit))};
  if (total > unit) totals.insert(totals.begin(), std::to_string(total / unit * unit));
  const std::string factors = known_name.empty()
                                  ? counted(ranks, "rank")
                                  : fmt::format("{} x {} {} = {}", counted(ranks, "rank"), known_name, known, unit);
  batch.total.reject(fmt::format("{} does not divide it.\nUse {}a train_batch_size of {}.", factors,
                                 rank_counts.empty() ? "" : listed(rank_counts) + " ranks, or ", listed(totals)));
}

int64_t read_wave(const BatchSettings& batch, int64_t all) {
  return *batch.wave == "all" ? all : batch.wave->get<int64_t>();
}

// Two of the three sizes give the third.
void read_batch(const BatchSettings& batch, int64_t ranks, int blocks, const SearchSpace& search_space,
                Strategy& strategy) {
  const std::optional<int64_t> total = batch.total.find();
  const bool has_micro = batch.micro.is_stated();
  const bool has_accumulation = batch.accumulation.is_stated();
  strategy.batch.micro_batch = *batch.micro;
  strategy.batch.accumulation = *batch.accumulation;
  const int64_t product = strategy.batch.micro_batch * strategy.batch.accumulation * ranks;
  if (total && has_micro && has_accumulation) {
    if (*total != product) {
      batch.total.reject(fmt::format("{} x micro-batch {} x accumulation {} = {}.\nLeave out one of {}, {} and {}.",
                                     counted(ranks, "rank"), *batch.micro, *batch.accumulation, product,
                                     batch.total.key(), batch.micro.key(), batch.accumulation.key()));
    }
  } else if (total && !batch.tokens.has_value()) {
    const int64_t known = has_micro ? strategy.batch.micro_batch : strategy.batch.accumulation;
    if (*total % (ranks * known) != 0)
      reject_indivisible(batch, ranks, known, has_micro ? "micro-batch" : (has_accumulation ? "accumulation" : ""));
    (has_micro ? strategy.batch.accumulation : strategy.batch.micro_batch) = *total / (ranks * known);
  }
  if (batch.tokens.has_value()) {
    // The rest follows from the longest row.
    strategy.batch.token_budget = *batch.tokens;
    strategy.batch.packed_samples = total.value_or(product);
    strategy.batch.wave = read_wave(batch, strategy.batch.packed_samples);
    return;
  }
  if (search_space.micro_batch) strategy.batch.accumulation *= std::exchange(strategy.batch.micro_batch, 1);
  if (strategy.batch.accumulation > most_accumulation(blocks) && !search_space.micro_batch) {
    (has_accumulation ? batch.accumulation : batch.total)
        .reject(fmt::format("a step of this model takes at most {} micro-batches a rank. Raise {}.",
                            most_accumulation(blocks), batch.micro.key()));
  }
  strategy.batch.wave = read_wave(batch, strategy.batch.accumulation);
  if (strategy.batch.wave > strategy.batch.accumulation) {
    batch.wave.reject(fmt::format(R"(a step has only {} micro-batch{} on each rank. Use at most that, or "all".)",
                                  strategy.batch.accumulation, strategy.batch.accumulation == 1 ? "" : "es"));
  }
}

void read_precision(const PrecisionSettings& precision, const Hardware& hardware, Strategy& strategy) {
  const bool old_gpu = hardware.gpu && !hardware.bf16_matmul;
  if (old_gpu && *precision.bf16) {
    precision.bf16.reject(
        fmt::format("{} has no bf16, which needs sm_80.\nSet bf16.enabled to false and fp16.enabled to true, "
                    "or both to \"auto\".",
                    hardware.gpu->bf16_matmul() ? "another rank's GPU" : "the " + hardware.gpu->name));
  }
  const bool fp16 = precision.fp16.is_auto() ? old_gpu : *precision.fp16;
  const bool bf16 = precision.bf16.is_auto() ? hardware.bf16_matmul && !fp16 : *precision.bf16;
  if (fp16 && bf16)
    precision.bf16.reject(fmt::format("{} enables fp16 too. Switch one of them off.", precision.fp16.origin()));
  if (fp16 || bf16) strategy.precision.type = fp16 ? DType::fp16 : DType::bf16;
  strategy.precision.tf32 = *precision.tf32 && hardware.has_tf32(strategy.precision.type);
  strategy.precision.communication_type =
      type_named(precision.communication_type.value_or(std::string(name_of(strategy.precision.type))));

  if (*precision.bf16_master_weights) strategy.precision.master_type = DType::bf16;
  if (!precision.bf16_moments.value_or(false)) return;
  if (strategy.precision.master_type != DType::bf16)
    precision.bf16_moments.reject(
        fmt::format("as in DeepSpeed, that needs {} too.", precision.bf16_master_weights.key()));
  strategy.precision.moment_type = DType::bf16;
}

void read_groups(const StrategySettings& stated, int ranks, const SearchSpace& search_space, Strategy& strategy) {
  const int64_t size = stated.shard_ranks.stated_or(0);
  if (size == 0 || (strategy.stage < 2 && !search_space.stage)) return;
  if (ranks % size != 0) {
    std::vector<std::string> sizes;
    for (int divisor = 1; divisor <= ranks; ++divisor) {
      if (ranks % divisor == 0) sizes.push_back(std::to_string(divisor));
    }
    stated.shard_ranks.reject(
        fmt::format("it must divide the {}. Use {}, or 0 for all of them.", counted(ranks, "rank"), listed(sizes)));
  }
  strategy.shard_ranks = static_cast<int>(size % ranks);
}

// The recompute levels that the config gives for single blocks.
std::vector<std::optional<Recompute>> stated_levels(const StrategySettings& stated, int blocks) {
  const auto block_number = [&](const Entry& entry, int64_t block) {
    if (block < 0 || block >= blocks)
      entry.reject(fmt::format("there is no block {}: the model's are numbered 0 to {}.", block, blocks - 1));
    return block;
  };
  std::vector<std::optional<Recompute>> chosen(blocks);
  const Setting<Json>& by_block = stated.recompute_layers;
  const Json layers = by_block.value_or(Json::object());
  if (layers.is_array() && std::ssize(layers) != blocks)
    by_block.reject(fmt::format("the model has {}, and each needs a level.", counted(blocks, "block")));
  for (const auto& item : layers.items()) {
    const std::string& name = item.key();
    int64_t block = 0;
    std::from_chars(name.data(), name.data() + name.size(), block);
    if (std::to_string(block) != name) by_block.reject(fmt::format("{} is no block number.", shown(name)));
    chosen[block_number(by_block.entry(), block)] = item.value().get<Recompute>();
  }
  for (const int64_t block : *stated.no_recompute_layers) {
    std::optional<Recompute>& level = chosen[block_number(stated.no_recompute_layers.entry(), block)];
    if (level.value_or(Recompute::none) != Recompute::none)
      stated.no_recompute_layers.reject(fmt::format("{} gives block {} another level.", by_block.key(), block));
    level = Recompute::none;
  }
  return chosen;
}

}  // namespace

Json tile_value(const Strategy& strategy) {
  const int64_t tile = strategy.tile_tokens;
  return tile == 0 || tile == strategy.efficient_rows ? Json(tile > 0) : Json(tile);
}

std::optional<SearchSpace> read_search_space(const Settings& settings, int blocks) {
  const StrategySettings& stated = settings.strategy;
  const BatchSettings& batch = settings.batch;
  if (*stated.choice != "auto") return std::nullopt;
  SearchSpace search_space{
      .stage = !stated.stage.is_stated(),
      .offload_optimizer = !stated.offload_optimizer.device.is_stated(),
      .offload_parameters = !stated.offload_param.device.is_stated(),
      .offload_activations = !stated.offload_activations.is_stated(),
      .micro_batch = !batch.micro.is_stated() && !batch.accumulation.is_stated() && !batch.tokens.is_stated(),
      .wave = !batch.wave.is_stated(),
      .one_wave = *batch.wave == "all",
      .tiles = !stated.tile_mlp.is_stated(),
      .shares = true,
      .groups = !stated.shard_ranks.is_stated()};
  for (const std::optional<Recompute>& level : stated_levels(stated, blocks))
    search_space.recompute.push_back(!level && !stated.recompute_level.is_stated());
  return search_space;
}

bool has_tiles(const ModelDescription& model) { return !model.bridged && !projections_of(model.model).empty(); }

SearchSpace narrowed(SearchSpace search_space, const Strategy& given, const ModelDescription& model, bool has_disk) {
  // A reproducible run's bits depend on the micro-batch and the tile size, so the planner must not choose them by the
  // ranks or the memory. An unstated micro-batch stays at 1.
  if (given.reproducible) search_space.micro_batch = search_space.tiles = false;
  if (!has_tiles(model)) search_space.tiles = false;
  search_space.disk = has_disk;
  return search_space;
}

Strategy read_strategy(const Settings& settings, int ranks, int blocks, const Hardware& hardware,
                       const SearchSpace& search_space) {
  const StrategySettings& stated = settings.strategy;
  Strategy strategy;
  read_batch(settings.batch, ranks, blocks, search_space, strategy);
  read_precision(settings.precision, hardware, strategy);
  strategy.multiplies_nf4 = strategy.precision.tf32 && !hardware.gpu;  // int16 is packed straight from it
  strategy.efficient_rows = hardware.efficient_rows();
  strategy.stage = search_space.stage ? 3 : static_cast<int>(*stated.stage);
  read_groups(stated, ranks, search_space, strategy);
  strategy.reproducible = *stated.reproducible;
  strategy.tensor_fusion = *stated.tensor_fusion;
  read_offloads(stated, strategy);
  strategy.offload.activations = *stated.offload_activations;
  const Json& tile = *stated.tile_mlp;
  strategy.tile_tokens = tile.is_boolean() ? (tile == true ? strategy.efficient_rows : 0) : tile.get<int64_t>();
  strategy.recompute.clear();
  for (const std::optional<Recompute>& level : stated_levels(stated, blocks))
    strategy.recompute.push_back(level.value_or(static_cast<Recompute>(*stated.recompute_level)));
  return strategy;
}

Strategy fitted_to_rows(Strategy strategy, const Settings& settings, int64_t longest, const RowLengths& lengths,
                        int ranks) {
  strategy.batch.sequence_length = longest;
  if (lengths != RowLengths::all_of(static_cast<double>(longest))) strategy.batch.lengths = lengths;
  if (!strategy.packs()) return strategy;
  if (strategy.batch.token_budget < longest) {
    settings.batch.tokens.reject(
        fmt::format("a micro-batch must hold the longest row, which has {} tokens. Raise it, or "
                    "cut rows shorter with data.sequence_length.",
                    longest));
  }
  strategy = packed(strategy, strategy.batch.token_budget, strategy.batch.packed_samples, ranks);
  if (const int64_t most = most_accumulation(static_cast<int>(strategy.recompute.size()));
      strategy.batch.accumulation > most)
    settings.batch.tokens.reject(
        fmt::format("a step of this model takes at most {} micro-batches a rank. Raise it.", most));
  return strategy;
}

std::vector<std::string> assignments_between(const Strategy& from, const Strategy& to, const Settings& settings) {
  const BatchSettings& batch = settings.batch;
  const StrategySettings& stated = settings.strategy;
  std::vector<std::string> assignments;
  const auto set_if = [&](bool changed, std::string_view key, const auto& value) {
    if (changed) assignments.push_back(fmt::format("--set {}={}", key, value));
  };
  set_if(from.stage != to.stage, "zero_optimization.stage", to.stage);
  set_if(from.shard_ranks != to.shard_ranks, stated.shard_ranks.key(), to.shard_ranks);
  set_if(from.batch.token_budget != to.batch.token_budget, batch.tokens.key(), to.batch.token_budget);
  set_if(!to.packs() && from.batch.micro_batch != to.batch.micro_batch, batch.micro.key(), to.batch.micro_batch);
  set_if(!to.packs() && from.batch.accumulation != to.batch.accumulation, batch.accumulation.key(),
         to.batch.accumulation);
  set_if(from.batch.wave != to.batch.wave || (*batch.wave == "all" && to.batch.wave != to.batch.accumulation),
         "accumulation_wave", to.batch.wave);
  if (from.recompute != to.recompute) {
    const bool uniform = std::ranges::count(to.recompute, to.recompute.front()) == std::ssize(to.recompute);
    set_if(!stated.no_recompute_layers->empty(), "recompute.no_recompute_layers", "null");
    set_if(uniform && stated.recompute_layers.has_value(), "recompute.layers", "null");
    set_if(uniform, "recompute.level", static_cast<int>(to.recompute.front()));
    set_if(!uniform, "recompute.layers", "'" + json_text(to.recompute) + "'");
  }
  const Json before = offload_keys(from);
  const Json after = offload_keys(to);
  for (const auto& item : after.items()) {
    const Json& value = item.value();
    const Json& earlier = before[item.key()];
    const bool is_default = value == default_of(item.key()) && earlier.is_null();
    set_if(!value.is_null() && value != earlier && !is_default, item.key(),
           value.is_string() ? value.get<std::string>() : json_text(value));
  }
  set_if(from.tile_tokens != to.tile_tokens, "tile_mlp", json_text(tile_value(to)));
  set_if(from.offload.activations != to.offload.activations, "offload_activations", to.offload.activations);
  return assignments;
}

}  // namespace shardwise
