#include "sharding/planner/dimensions.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "sharding/packing.h"
#include "sharding/planner/tiers.h"

namespace shardwise {
namespace {

struct SearchContext {
  const Job& given;
  const SearchSpace& space;
  int ranks;
  int64_t samples;
};

using Strategies = std::vector<Strategy>;
// Returns the strategy with each value of one setting that is worth trying, or none if no value is valid.
using ValuesToTry = Strategies (*)(const Strategy&, bool is_free, const SearchContext&);

// The members of a Strategy that make up one setting, as a list of numbers.
struct Members {
  std::vector<double> (*read)(const Strategy&);
  void (*write)(Strategy&, const std::vector<double>&);
};

// `tie` returns references to the members.
template <class Tie>
Members members(Tie /*tie*/) {
  return {[](const Strategy& s) {
            return std::apply([](const auto&... all) { return std::vector{static_cast<double>(all)...}; }, Tie{}(s));
          },
          [](Strategy& s, const std::vector<double>& numbers) {
            size_t next = 0;
            std::apply([&]<class... Member>(Member&... all) { ((all = static_cast<Member>(numbers.at(next++))), ...); },
                       Tie{}(s));
          }};
}

struct Dimension {
  bool is_free(const SearchSpace& space) const {
    return std::ranges::all_of(freed_by, [&](bool SearchSpace::* flag) { return space.*flag; });
  }

  std::vector<bool SearchSpace::*> freed_by;  // It is free if all of these are set.
  Members members;
  ValuesToTry values = nullptr;  // Null if a later part of the search chooses it.
  int family_weight = 0;         // What its first member adds to family_of(), if that is not 0.
};

// Thins a list of more than `few` numbers to a roughly geometric series, and keeps the largest.
std::vector<int64_t> thinned(const std::vector<int64_t>& numbers, size_t few) {
  std::vector<int64_t> kept;
  for (const int64_t number : numbers) {
    if (numbers.size() <= few || kept.empty() || number >= 2 * kept.back() || number == numbers.back())
      kept.push_back(number);
  }
  return kept;
}

// They start at the longest row, and double until one holds a rank's part of a usual step with some room to spare.
std::vector<int64_t> token_budgets(const Batching& batch, int64_t rows) {
  const double mean = batch.lengths.mean > 0 ? batch.lengths.mean : static_cast<double>(batch.sequence_length);
  const int64_t ample =
      std::min(rows * batch.sequence_length, round_up(std::llround(1.25 * mean * static_cast<double>(rows)), 64));
  std::vector<int64_t> budgets{batch.sequence_length};
  while (budgets.back() < ample) budgets.push_back(std::min(ample, 2 * budgets.back()));
  return budgets;
}

// If rows differ much in length, a budget of tokens needs less memory than a count of rows for the same work, so only
// budgets are tried.
Strategies micro_batches(const Strategy& s, bool is_free, const SearchContext& context) {
  const int64_t rows = divide_up(context.samples, context.ranks);
  const double mean = s.batch.lengths.mean;
  const bool are_uneven = mean > 0 && mean < 0.9 * static_cast<double>(s.batch.sequence_length);
  Strategies all;
  if (s.packs() || (is_free && are_uneven)) {
    for (const int64_t budget : is_free ? token_budgets(s.batch, rows) : std::vector{s.batch.token_budget})
      all.push_back(packed(s, budget, context.samples, context.ranks));
  } else {
    for (const int64_t size : is_free ? thinned(divisors(rows), 24) : std::vector{s.batch.micro_batch}) {
      if (rows % size != 0) continue;
      Batching& batch = all.emplace_back(s).batch;
      batch.micro_batch = size;
      batch.accumulation = rows / size;
    }
  }
  std::erase_if(all, [&](const Strategy& one) {
    return one.micro_batch_tokens() > INT32_MAX ||
           one.batch.accumulation > most_accumulation(context.given.model.block_count());
  });
  return all;
}

// A tile that takes the whole micro-batch would change nothing.
Strategies tiles(const Strategy& s, bool is_free, const SearchContext& /*context*/) {
  if (!is_free) return {s};
  Strategies all(s.micro_batch_tokens() > s.efficient_rows ? 2 : 1, s);
  all.back().tile_tokens = s.efficient_rows;
  all.front().tile_tokens = 0;
  return all;
}

Strategies waves(const Strategy& s, bool is_free, const SearchContext& context) {
  const int64_t fixed = context.space.one_wave ? s.batch.accumulation : s.batch.wave;
  Strategies all;
  for (const int64_t wave :
       is_free ? thinned(divisors(usual_step(s, context.ranks).batch.accumulation), 6) : std::vector{fixed}) {
    if (wave <= s.batch.accumulation) all.emplace_back(s).batch.wave = wave;
  }
  return all;
}

Strategies stages(const Strategy& s, bool is_free, const SearchContext& /*context*/) {
  Strategies all(is_free ? 4 : 1, s);
  for (int stage = 0; is_free && stage < 4; ++stage) all[stage].stage = stage;
  return all;
}

Strategies off_and_on(const Strategy& s, bool Offload::* flag) {
  Strategies both(2, s);
  both[0].offload.*flag = false;
  both[1].offload.*flag = true;
  return both;
}

Strategies optimizer_offloads(const Strategy& s, bool is_free, const SearchContext& context) {
  if (!is_free || context.given.mode() != Mode::train) return {s};
  Strategy whole = s;
  whole.offload.optimizer_shares = {};
  return off_and_on(whole, &Offload::optimizer);
}

Strategies parameter_offloads(const Strategy& s, bool is_free, const SearchContext& /*context*/) {
  Strategy whole = s;
  whole.offload.parameter_shares = {};
  Strategies all = is_free ? off_and_on(whole, &Offload::parameters) : Strategies{s};
  std::erase_if(all, [](const Strategy& one) { return one.offload.parameters && one.stage != 3; });
  return all;
}

Strategies activation_offloads(const Strategy& s, bool is_free, const SearchContext& context) {
  return is_free && context.given.mode() == Mode::train ? off_and_on(s, &Offload::activations) : Strategies{s};
}

// The search adds groups only where a simulation shows that communication slows a candidate down.
Strategies without_groups(const Strategy& s, bool is_free, const SearchContext& /*context*/) {
  Strategies all{s};
  if (is_free) all.front().shard_ranks = 0;
  return all;
}

// The values of a row may depend on those of the rows above it.
const std::vector<Dimension>& dimensions() {
  using S = SearchSpace;
  static const std::vector<Dimension> table{
      {{&S::micro_batch},
       members([](auto& s) {
         return std::tie(s.batch.micro_batch, s.batch.accumulation, s.batch.token_budget, s.batch.packed_samples);
       }),
       micro_batches},
      {{&S::tiles}, members([](auto& s) { return std::tie(s.tile_tokens); }), tiles},
      {{&S::wave}, members([](auto& s) { return std::tie(s.batch.wave); }), waves},
      {{&S::stage}, members([](auto& s) { return std::tie(s.stage); }), stages},
      {{&S::offload_activations},
       members([](auto& s) { return std::tie(s.offload.activations); }),
       activation_offloads,
       4},
      {{&S::offload_optimizer}, members([](auto& s) { return std::tie(s.offload.optimizer); }), optimizer_offloads, 8},
      {{&S::offload_parameters},
       members([](auto& s) { return std::tie(s.offload.parameters); }),
       parameter_offloads,
       16},
      {{&S::groups}, members([](auto& s) { return std::tie(s.shard_ranks); }), without_groups, 64},
      {{&S::shares, &S::offload_optimizer}, members([](auto& s) {
         return std::tie(s.offload.optimizer_shares.offloaded, s.offload.optimizer_shares.on_disk);
       })},
      {{&S::shares, &S::offload_parameters}, members([](auto& s) {
         return std::tie(s.offload.parameter_shares.offloaded, s.offload.parameter_shares.on_disk);
       })}};
  return table;
}

bool is_extra_in_use(const Dimension& dimension, const Strategy& strategy) {
  return dimension.family_weight > 0 && dimension.members.read(strategy).front() != 0;
}

}  // namespace

SearchSpace SearchSpace::everything(int blocks) {
  SearchSpace space{.recompute = std::vector(blocks, true)};
  for (const Dimension& dimension : dimensions()) {
    for (bool SearchSpace::* flag : dimension.freed_by) space.*flag = true;
  }
  return space;
}

bool SearchSpace::allows(const Strategy& given, const Strategy& other, int ranks) const {
  if (other.batch_size(ranks) != given.batch_size(ranks) || (!disk && !uses_disk(given) && uses_disk(other)))
    return false;
  Strategy undone = other;  // with each free choice set back to the given one
  if (one_wave && other.batch.wave == other.batch.accumulation) undone.batch.wave = given.batch.wave;
  for (const Dimension& dimension : dimensions()) {
    if (dimension.is_free(*this)) dimension.members.write(undone, dimension.members.read(given));
  }
  for (size_t block = 0; block < std::min(recompute.size(), undone.recompute.size()); ++block) {
    if (recompute[block]) undone.recompute[block] = given.recompute[block];
  }
  return undone == given;
}

ChosenValues chosen_values(const Strategy& strategy) {
  ChosenValues values;
  for (const Dimension& dimension : dimensions()) values.push_back(dimension.members.read(strategy));
  std::vector<double>& levels = values.emplace_back();
  for (const Recompute level : strategy.recompute) levels.push_back(static_cast<double>(level));
  return values;
}

Strategy with_chosen_values(Strategy strategy, const ChosenValues& values) {
  for (size_t row = 0; row < dimensions().size(); ++row) dimensions()[row].members.write(strategy, values.at(row));
  std::ranges::transform(values.back(), strategy.recompute.begin(),
                         [](double level) { return static_cast<Recompute>(static_cast<int>(level)); });
  return strategy;
}

std::vector<Strategy> all_combinations(const Job& given, const SearchSpace& search_space, int ranks, int64_t samples) {
  Strategies all{given.strategy};
  for (const Dimension& dimension : dimensions()) {
    if (dimension.values == nullptr) continue;
    for (const Strategy& strategy : std::exchange(all, {})) {
      std::ranges::move(
          dimension.values(strategy, dimension.is_free(search_space), {given, search_space, ranks, samples}),
          std::back_inserter(all));
    }
  }
  return all;
}

int family_of(const Strategy& strategy) {
  int family = strategy.stage;
  for (const Dimension& dimension : dimensions())
    family += is_extra_in_use(dimension, strategy) ? dimension.family_weight : 0;
  return family;
}

int complexity_of(const Strategy& strategy) {
  const auto in_use = [&](const Dimension& dimension) { return is_extra_in_use(dimension, strategy); };
  return static_cast<int>(std::ranges::count_if(dimensions(), in_use)) + (uses_disk(strategy) ? 1 : 0);
}

std::vector<int64_t> divisors(int64_t number) {
  std::set<int64_t> all;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) all.insert({divisor, number / divisor});
  }
  return {all.begin(), all.end()};
}

std::vector<int> group_sizes(const Hosts& hosts, int ranks) {
  std::vector<int> sizes;
  if (ranks % hosts.count() != 0) return sizes;
  for (int size = ranks / hosts.count(); size < ranks; size *= 4) {
    if (ranks % size == 0 && size > 1) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace shardwise
