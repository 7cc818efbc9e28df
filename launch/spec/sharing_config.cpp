#include "launch/spec/sharing_config.h"

#include <algorithm>

#include "sharding/packing.h"
#include "sharding/prefixes.h"

namespace shardwise {
namespace {

constexpr int64_t inspected_samples = 256;

// Empty if there is none.
std::string obstacle_to_sharing(const OpenModel& model, Mode mode) {
  const auto& units = model.tuned.units;
  if (!std::ranges::all_of(units, [](const auto& unit) { return unit->traits().takes_prefix_trees; }))
    return "that is only for the built-in causal families.";
  const bool has_dropout = model.tuning.lora.dropout > 0 ||
                           std::ranges::any_of(units, [](const auto& unit) { return unit->traits().has_dropout; });
  if (mode == Mode::train && model.tuned.drops && has_dropout)
    return "each row needs a dropout mask of its own. Set disable_dropout to true.";
  return "";
}

std::unique_ptr<const Samples> first_in_order(const Settings& settings, const Data& data, int64_t count) {
  const Dataset& set = *data.shown_set();
  const uint64_t seed = settings.data.seed.value_or(*settings.seed);
  return set.in_order(std::min(count, set.count()), data.train && data.shuffle ? std::optional(seed) : std::nullopt);
}

}  // namespace

bool may_share_prefixes(const Settings& settings, const OpenModel& model, Mode mode) {
  const Setting<bool>& stated = settings.strategy.share_prefixes;
  const std::string obstacle = obstacle_to_sharing(model, mode);
  if (stated.value_or(false) && !obstacle.empty()) stated.reject(obstacle);
  return stated.value_or(true) && obstacle.empty();
}

Strategy with_sharing(Strategy strategy, const Settings& settings, const Data& data, const Model& model, int ranks,
                      bool has_free_batch) {
  constexpr double least_saving = 0.05;
  const Setting<bool>& stated = settings.strategy.share_prefixes;
  if (model.short_context() > 0 && data.sequence_length > model.short_context()) {
    if (stated.has_value())
      stated.reject("under LongRoPE a long row and a short row differ from their first token on.");
    return strategy;
  }
  strategy.shares_prefixes = stated.has_value();
  if (!data.has_rows || data.shown_set() == nullptr) return strategy;
  // The samples that can meet in a micro-batch. For a reproducible run, the answer must not follow the ranks.
  const int64_t together = strategy.packs() || has_free_batch ? strategy.batch_size(ranks) : strategy.batch.micro_batch;
  const RowLengths lengths = with_shared_starts(data.shown_set()->lengths(),
                                                *first_in_order(settings, data, inspected_samples), together, model);
  strategy.shares_prefixes |= lengths.shared_within + lengths.shared_between >= least_saving * lengths.mean;
  if (strategy.shares_prefixes) strategy.batch.lengths = lengths;
  return strategy;
}

double saved_share(const Job& job, const Settings& settings, const Data& data) {
  if (data.shown_set() == nullptr) return 0;
  const int64_t step = job.batch_size();
  const std::unique_ptr<const Samples> samples = first_in_order(settings, data, round_up(inspected_samples, step));
  double tokens = 0;
  double distinct = 0;
  for (int64_t first = 0; first < samples->count(); first += step) {
    const int64_t end = std::min(samples->count(), first + step);
    for (Rows& rows : job.mode() == Mode::train
                          ? deal_step(*samples, first, end, job.strategy, job.ranks, job.model.inputs)
                          : deal_in_order(*samples, first, end, job.strategy, INT64_MAX)) {
      share_prefixes(rows, *samples, job.model);
      tokens += static_cast<double>(rows.tokens());
      distinct += static_cast<double>(rows.distinct_tokens());
    }
  }
  return 1 - distinct / tokens;
}

}  // namespace shardwise
