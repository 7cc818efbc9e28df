#include "launch/spec/strategy_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "launch/spec/offload_config.h"
#include "models/tuning/tuning.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/packing.h"

namespace shardwise {
namespace {

constexpr const char* total_key = "train_batch_size";
constexpr const char* micro_key = "train_micro_batch_size_per_gpu";
constexpr const char* accumulation_key = "gradient_accumulation_steps";
constexpr const char* budget_key = "micro_batch_tokens";
constexpr const char* group_key = "zero_optimization.shard_ranks";
constexpr const char* old_group_key = "zero_optimization.mics_shard_size";
constexpr const char* master_type_key = "bf16.bf16_master_weights_and_grads";
constexpr const char* moment_type_key = "bf16.bf16_optimizer_states";

// `known` is what the user fixed beside the total: a micro-batch, an accumulation count, or nothing.
[[noreturn]] void reject_indivisible(const Config& config, int64_t total, int64_t ranks, int64_t known,
                                     const std::string& known_name) {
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
  config.reject(total_key, fmt::format("{} does not divide it.\nUse {}a train_batch_size of {}.", factors,
                                       rank_counts.empty() ? "" : listed(rank_counts) + " ranks, or ", listed(totals)));
}

int64_t read_wave(Config& config, int64_t all) {
  const Json wave = config.get<Json>("accumulation_wave");
  return wave == "all" ? all : wave.get<int64_t>();
}

// Two of the three sizes give the third.
void read_batch(Config& config, int64_t ranks, int blocks, const SearchSpace& search_space, Strategy& strategy) {
  const auto total = config.find<int64_t>(total_key);
  const auto micro = config.find<int64_t>(micro_key);
  const auto accumulation = config.find<int64_t>(accumulation_key);
  const auto budget = config.find<int64_t>(budget_key);
  strategy.micro_batch = micro.value_or(default_of(micro_key).get<int64_t>());
  strategy.accumulation = accumulation.value_or(default_of(accumulation_key).get<int64_t>());
  if (total && micro && accumulation) {
    if (*total != *micro * *accumulation * ranks) {
      config.reject(total_key,
                    fmt::format("{} x micro-batch {} x accumulation {} = {}.\nLeave out one of {}, {} and {}.",
                                counted(ranks, "rank"), *micro, *accumulation, *micro * *accumulation * ranks,
                                total_key, micro_key, accumulation_key));
    }
  } else if (total && !budget) {
    const int64_t known = micro.value_or(strategy.accumulation);
    if (*total % (ranks * known) != 0) {
      reject_indivisible(config, *total, ranks, known, micro ? "micro-batch" : (accumulation ? "accumulation" : ""));
    }
    (micro ? strategy.accumulation : strategy.micro_batch) = *total / (ranks * known);
  }
  if (budget) {
    // The rest follows from the longest row.
    strategy.token_budget = *budget;
    strategy.packed_samples = total.value_or(strategy.micro_batch * strategy.accumulation * ranks);
    config.resolve(total_key, strategy.packed_samples);
    for (const char* key : {micro_key, accumulation_key}) config.leave_unresolved(key);
    strategy.wave = read_wave(config, strategy.packed_samples);
    return;
  }
  if (search_space.micro_batch) strategy.accumulation *= std::exchange(strategy.micro_batch, 1);
  if (strategy.accumulation > most_accumulation(blocks) && !search_space.micro_batch) {
    config.reject(accumulation ? accumulation_key : total_key,
                  fmt::format("a step of this model takes at most {} micro-batches a rank. Raise {}.",
                              most_accumulation(blocks), micro_key));
  }
  config.resolve(total_key, strategy.micro_batch * strategy.accumulation * ranks);
  config.resolve(micro_key, strategy.micro_batch);
  config.resolve(accumulation_key, strategy.accumulation);

  strategy.wave = read_wave(config, strategy.accumulation);
  if (strategy.wave > strategy.accumulation) {
    config.reject("accumulation_wave", fmt::format(R"(a step has only {} on each rank. Use at most that, or "all".)",
                                                   fmt::format("{} micro-batch{}", strategy.accumulation,
                                                               strategy.accumulation == 1 ? "" : "es")));
  }
}

void read_precision(Config& config, const Hardware& hardware, Strategy& strategy) {
  const bool old_gpu = hardware.gpu && !hardware.bf16_matmul;
  if (old_gpu && config.find<bool>("bf16.enabled").value_or(false)) {
    config.reject("bf16.enabled",
                  fmt::format("{} has no bf16, which needs sm_80.\nSet bf16.enabled to false and fp16.enabled to true, "
                              "or both to \"auto\".",
                              hardware.gpu->bf16_matmul() ? "another rank's GPU" : "the " + hardware.gpu->name));
  }
  const auto enabled = [&](const char* key, bool if_auto) {
    return config.is_auto(key) ? config.get(key, if_auto) : config.get<bool>(key);
  };
  const bool fp16 = enabled("fp16.enabled", old_gpu);
  const bool bf16 = enabled("bf16.enabled", hardware.bf16_matmul && !fp16);
  if (fp16 && bf16) {
    config.reject("bf16.enabled",
                  fmt::format("{} enables fp16 too. Switch one of them off.", config.origin("fp16.enabled")));
  }
  if (fp16 || bf16) strategy.type = fp16 ? DType::fp16 : DType::bf16;
  const bool tf32 = config.get<bool>("tf32");
  strategy.tf32 = tf32 && strategy.type == DType::fp32 && hardware.has_tf32();
  if (tf32 && !strategy.tf32) config.note_no_effect("tf32");
  strategy.communication_type = type_named(config.get("communication_data_type", std::string(name_of(strategy.type))));
}

void read_state_types(Config& config, Strategy& strategy) {
  if (config.get<bool>(master_type_key)) strategy.master_type = DType::bf16;
  if (!config.get<bool>(moment_type_key)) return;
  if (strategy.master_type != DType::bf16)
    config.reject(moment_type_key, fmt::format("as in DeepSpeed, that needs {} too.", master_type_key));
  strategy.moment_type = DType::bf16;
}

// Any value has always been accepted under the old key, so one that cannot be used stays without effect.
std::optional<int> old_group_size(const Config& config, int ranks) {
  const int64_t size = as_integer(config.peek<Json>(old_group_key).value_or(Json())).value_or(0);
  return size > 0 && ranks % size == 0 ? std::optional(static_cast<int>(size)) : std::nullopt;
}

void read_groups(Config& config, int ranks, const SearchSpace& search_space, Strategy& strategy) {
  const bool has_effect = strategy.stage >= 2 || search_space.stage;
  const std::optional<int> old_size =
      has_effect && !config.peek<int>(group_key) ? old_group_size(config, ranks) : std::nullopt;
  if (old_size) config.note_use(old_group_key);
  const int size = old_size ? config.get(group_key, *old_size) : config.get<int>(group_key);
  if (size == 0) return;
  if (!has_effect) return config.note_no_effect(group_key);
  if (ranks % size != 0) {
    std::vector<std::string> sizes;
    for (int divisor = 1; divisor <= ranks; ++divisor) {
      if (ranks % divisor == 0) sizes.push_back(std::to_string(divisor));
    }
    config.reject(group_key, fmt::format("it must divide the {}. Use {}, or 0 for all of them.", counted(ranks, "rank"),
                                         listed(sizes)));
  }
  strategy.shard_ranks = size % ranks;
}

Json tile_value(const Strategy& strategy) {
  const int64_t tile = strategy.tile_tokens;
  return tile == 0 || tile == strategy.efficient_rows ? Json(tile > 0) : Json(tile);
}

// The recompute levels that the config gives for single blocks.
std::vector<std::optional<Recompute>> stated_levels(Config& config, int blocks) {
  const auto block_number = [&](const char* key, int64_t block) {
    if (block < 0 || block >= blocks) {
      config.reject(key, fmt::format("there is no block {}: the model's are numbered 0 to {}.", block, blocks - 1));
    }
    return block;
  };
  std::vector<std::optional<Recompute>> chosen(blocks);
  constexpr const char* layers_key = "recompute.layers";
  const Json layers = config.find<Json>(layers_key).value_or(Json::object());
  if (layers.is_array() && std::ssize(layers) != blocks) {
    config.reject(layers_key, fmt::format("the model has {}, and each needs a level.", counted(blocks, "block")));
  }
  for (const auto& item : layers.items()) {
    const std::string& name = item.key();
    int64_t block = 0;
    std::from_chars(name.data(), name.data() + name.size(), block);
    if (std::to_string(block) != name) config.reject(layers_key, fmt::format("{} is no block number.", shown(name)));
    chosen[block_number(layers_key, block)] = item.value().get<Recompute>();
  }
  constexpr const char* exempt_key = "recompute.no_recompute_layers";
  for (const int64_t block : config.get<std::vector<int64_t>>(exempt_key)) {
    std::optional<Recompute>& level = chosen[block_number(exempt_key, block)];
    if (level.value_or(Recompute::none) != Recompute::none) {
      config.reject(exempt_key, fmt::format("{} gives block {} another level.", layers_key, block));
    }
    level = Recompute::none;
  }
  return chosen;
}

std::vector<Recompute> read_recompute(Config& config, int blocks) {
  const std::vector<std::optional<Recompute>> chosen = stated_levels(config, blocks);
  std::vector<Recompute> levels(blocks);
  for (int block = 0; block < blocks; ++block) {
    const std::optional<Recompute> level = chosen[block];
    levels[block] = level ? *level : config.get<Recompute>("recompute.level");
  }
  return levels;
}

}  // namespace

std::optional<SearchSpace> read_search_space(Config& config, int blocks) {
  const bool automatic =
      config.find<std::string>("strategy").value_or(config.is_auto("strategy") ? "auto" : "") == "auto";
  config.resolve("strategy", "manual");  // the resolved config has every choice made
  if (!automatic) return std::nullopt;
  const auto unset = [&](const std::string& key) { return !config.peek<Json>(key); };
  SearchSpace search_space{
      .stage = unset("zero_optimization.stage"),
      .offload_optimizer = unset(optimizer_offload + std::string("device")),
      .offload_parameters = unset(parameter_offload + std::string("device")),
      .offload_activations = unset("offload_activations"),
      .micro_batch = unset(micro_key) && unset(accumulation_key) && unset(budget_key),
      .wave = unset("accumulation_wave"),
      .one_wave = config.peek<Json>("accumulation_wave").value_or(Json()) == "all",
      .tiles = unset("tile_mlp"),
      .shares = true,
      .groups = unset(group_key) && as_integer(config.peek<Json>(old_group_key).value_or(Json())).value_or(0) <= 0};
  for (const std::optional<Recompute>& level : stated_levels(config, blocks))
    search_space.recompute.push_back(!level && unset("recompute.level"));
  return search_space;
}

SearchSpace narrowed(SearchSpace search_space, const Strategy& given, const Model& plain, bool has_disk) {
  // The bits depend on these two sizes, so they must not follow the ranks or the memory. A free micro-batch stays at 1.
  if (given.reproducible) search_space.micro_batch = search_space.tiles = false;
  if (projections_of(plain).empty()) search_space.tiles = false;  // its blocks are written by hand
  search_space.disk = has_disk;
  return search_space;
}

void resolve_strategy(Config& config, const Strategy& strategy) {
  config.resolve("zero_optimization.stage", strategy.stage);
  config.resolve(group_key, strategy.shard_ranks);
  const Json offloads = offload_keys(strategy);
  for (const auto& item : offloads.items()) {
    if (!item.value().is_null()) config.resolve(item.key(), item.value());
  }
  config.resolve("tile_mlp", tile_value(strategy));
  config.resolve("offload_activations", strategy.offload_activations);
  if (strategy.packs()) {
    for (const char* key : {micro_key, accumulation_key}) config.leave_unresolved(key);
    config.resolve(budget_key, config.peek<int64_t>(budget_key).value_or(strategy.token_budget));
  } else {
    config.resolve(micro_key, strategy.micro_batch);
    config.resolve(accumulation_key, strategy.accumulation);
  }
  config.resolve("accumulation_wave", strategy.wave);
  config.resolve("recompute", {{"layers", strategy.recompute},
                               {"no_recompute_layers", config.resolved()["recompute"]["no_recompute_layers"]}});
}

Strategy read_strategy(Config& config, int ranks, int blocks, const Hardware& hardware,
                       const SearchSpace& search_space) {
  Strategy strategy;
  read_batch(config, ranks, blocks, search_space, strategy);
  read_precision(config, hardware, strategy);
  read_state_types(config, strategy);
  strategy.efficient_rows = hardware.efficient_rows();
  strategy.stage =
      search_space.stage ? config.get("zero_optimization.stage", 3) : config.get<int>("zero_optimization.stage");
  read_groups(config, ranks, search_space, strategy);
  strategy.reproducible = config.get<bool>("reproducible");
  strategy.tensor_fusion = config.get<bool>("tensor_fusion");
  read_offloads(config, strategy);
  strategy.offload_activations = config.get<bool>("offload_activations");
  const Json tile = config.get<Json>("tile_mlp");
  strategy.tile_tokens = tile.is_boolean() ? (tile == true ? strategy.efficient_rows : 0) : tile.get<int64_t>();
  strategy.recompute = read_recompute(config, blocks);
  return strategy;
}

Strategy fitted_to_rows(Strategy strategy, const Config& config, int64_t longest, const RowLengths& lengths,
                        int ranks) {
  strategy.sequence_length = longest;
  if (lengths != RowLengths::all_of(static_cast<double>(longest))) strategy.lengths = lengths;
  if (!strategy.packs()) return strategy;
  if (strategy.token_budget < longest) {
    config.reject(budget_key, fmt::format("a micro-batch must hold the longest row, which has {} tokens. Raise it, or "
                                          "cut rows shorter with data.sequence_length.",
                                          longest));
  }
  strategy = packed(strategy, strategy.token_budget, strategy.packed_samples, ranks);
  if (const int64_t most = most_accumulation(static_cast<int>(strategy.recompute.size())); strategy.accumulation > most)
    config.reject(budget_key,
                  fmt::format("a step of this model takes at most {} micro-batches a rank. Raise it.", most));
  return strategy;
}

std::vector<std::string> assignments_between(const Strategy& from, const Strategy& to, const Json& resolved) {
  std::vector<std::string> assignments;
  const auto set_if = [&](bool changed, std::string_view key, const auto& value) {
    if (changed) assignments.push_back(fmt::format("--set {}={}", key, value));
  };
  set_if(from.stage != to.stage, "zero_optimization.stage", to.stage);
  set_if(from.shard_ranks != to.shard_ranks, group_key, to.shard_ranks);
  set_if(from.token_budget != to.token_budget, budget_key, to.token_budget);
  set_if(!to.packs() && from.micro_batch != to.micro_batch, micro_key, to.micro_batch);
  set_if(!to.packs() && from.accumulation != to.accumulation, accumulation_key, to.accumulation);
  set_if(from.wave != to.wave || (resolved["accumulation_wave"] == "all" && to.wave != to.accumulation),
         "accumulation_wave", to.wave);
  if (from.recompute != to.recompute) {
    const Json& given = resolved["recompute"];
    const bool uniform = std::ranges::count(to.recompute, to.recompute.front()) == std::ssize(to.recompute);
    set_if(!given["no_recompute_layers"].empty(), "recompute.no_recompute_layers", "null");
    set_if(uniform && given.contains("layers"), "recompute.layers", "null");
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
  set_if(from.offload_activations != to.offload_activations, "offload_activations", to.offload_activations);
  return assignments;
}

}  // namespace shardwise
