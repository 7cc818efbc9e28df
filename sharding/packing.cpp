#include "sharding/packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <queue>
#include <utility>

#include "runtime/error.h"
#include "runtime/sample_reader.h"
#include "runtime/sorting.h"

namespace shardwise {
namespace {

struct ShapedSample {
  int64_t place;
  SampleShape shape;
  int64_t repeats = 0;  // its leading tokens that the sample before it in the list has too
};

ShapedSample shaped_sample(const Samples& samples, int64_t place, const Strategy& strategy) {
  SampleShape shape = samples.shape(place);
  expect(shape.tokens <= strategy.batch.sequence_length, "a sample is longer than the sequence length");
  expect(shape.masked >= 0 && shape.masked <= shape.tokens, "a sample's count of masked tokens is impossible");
  const std::vector<int64_t>& lengths = shape.row_lengths;
  expect(
      lengths.empty() || (std::ranges::min(lengths) > 0 && std::reduce(lengths.begin(), lengths.end()) == shape.tokens),
      "a sample has an empty row, or its row_lengths do not add up to its tokens");
  return {place, std::move(shape)};
}

void append_sample(Rows& rows, const ShapedSample& sample) {
  rows.samples.push_back(sample.place);
  const auto add = [&](int64_t length) { rows.offsets.push_back(static_cast<int32_t>(rows.tokens() + length)); };
  if (sample.shape.row_lengths.empty()) add(sample.shape.tokens);
  std::ranges::for_each(sample.shape.row_lengths, add);
  rows.sample_rows.push_back(static_cast<int32_t>(rows.offsets.size() - 1));
  rows.targets += sample.shape.targets;
  rows.masked_before.push_back(static_cast<int32_t>(rows.masked_before.back() + sample.shape.masked));
}

// Each sample, the longest first, goes into the emptiest micro-batch. That cannot fail with room for all samples at the
// longest length: a micro-batch that is too full for one more already holds its share of them.
std::optional<std::vector<Rows>> spread_over(int64_t count, const std::vector<ShapedSample>& longest_first,
                                             int64_t budget) {
  std::vector<Rows> all(count);
  using Load = std::pair<int64_t, int64_t>;  // the tokens in a micro-batch, and its number
  std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
  for (int64_t number = 0; number < count; ++number) emptiest.emplace(0, number);
  for (const ShapedSample& sample : longest_first) {
    const auto [tokens, number] = emptiest.top();
    if (tokens + sample.shape.tokens > budget) return std::nullopt;
    emptiest.pop();
    append_sample(all[number], sample);
    emptiest.emplace(all[number].tokens(), number);
  }
  return all;
}

// The samples in the order of their first rows' ids, which puts those with a common start together.
std::vector<ShapedSample> sorted_by_start(const std::vector<ShapedSample>& all, const Samples& samples,
                                          const std::vector<Input>& inputs) {
  SampleReader reader(inputs);
  std::vector<std::pair<std::vector<int32_t>, size_t>> starts;
  for (const ShapedSample& sample : all) {
    const SampleShape& shape = sample.shape;
    const int32_t* ids = reader.read(samples, sample.place, shape.tokens)["input_ids"].row<int32_t>();
    starts.push_back(
        {{ids, ids + (shape.row_lengths.empty() ? shape.tokens : shape.row_lengths.front())}, starts.size()});
  }
  std::ranges::sort(starts);
  std::vector<ShapedSample> sorted;
  for (size_t index = 0; index < starts.size(); ++index) {
    const auto& [ids, number] = starts[index];
    sorted.push_back(all[number]);
    if (index > 0) sorted.back().repeats = std::ranges::mismatch(ids, starts[index - 1].first).in1 - ids.begin();
  }
  return sorted;
}

// Fills one micro-batch after another, each with at most `budget` tokens of which at most `most_distinct` are distinct.
std::vector<Rows> cut_in_order(const std::vector<ShapedSample>& sorted, int64_t budget, int64_t most_distinct) {
  std::vector<Rows> all;
  int64_t distinct = 0;
  for (const ShapedSample& sample : sorted) {
    distinct += sample.shape.tokens - sample.repeats;
    if (all.empty() || all.back().tokens() + sample.shape.tokens > budget || distinct > most_distinct) {
      all.emplace_back();
      distinct = sample.shape.tokens;
    }
    append_sample(all.back(), sample);
  }
  return all;
}

// As few rounds as hold the samples in their order, with the distinct tokens spread as evenly as that allows.
std::vector<Rows> cut_evenly(const std::vector<ShapedSample>& sorted, int64_t budget, int64_t round) {
  const int64_t count = round_up(std::ssize(cut_in_order(sorted, budget, budget)), round);
  int64_t enough = budget;
  for (int64_t too_few = 0; too_few + 1 < enough;) {
    const int64_t middle = (too_few + enough) / 2;
    (std::ssize(cut_in_order(sorted, budget, middle)) <= count ? enough : too_few) = middle;
  }
  std::vector<Rows> all = cut_in_order(sorted, budget, enough);
  all.resize(count);
  return all;
}

}  // namespace

Strategy packed(Strategy strategy, int64_t budget, int64_t samples, int ranks) {
  expect(budget >= strategy.batch.sequence_length, "a micro-batch of tokens cannot hold the longest row");
  // The bits of a reproducible run depend on the budget, so there it must not follow the ranks.
  const int64_t most_rows = strategy.reproducible ? samples : divide_up(samples, ranks);
  strategy.batch.token_budget = std::min(budget, most_rows * strategy.batch.sequence_length);
  strategy.batch.packed_samples = samples;
  strategy.batch.micro_batch = strategy.batch.token_budget / strategy.batch.sequence_length;
  strategy.batch.accumulation = divide_up(samples, strategy.batch.micro_batch * ranks);
  strategy.batch.wave = std::min(strategy.batch.wave, strategy.batch.accumulation);
  return strategy;
}

std::vector<int64_t> planned_accumulations(const Strategy& strategy) {
  std::vector<int64_t> counts;
  for (int64_t waves = 1; strategy.packs() && waves * strategy.batch.wave < strategy.batch.accumulation;
       waves += divide_up(waves, 3))
    counts.push_back(waves * strategy.batch.wave);
  counts.push_back(strategy.batch.accumulation);
  return counts;
}

Strategy usual_step(Strategy strategy, int ranks) {
  const RowLengths lengths = std::exchange(strategy.batch.lengths, {});
  if (lengths.mean == 0) return strategy;
  const double tokens = lengths.mean * static_cast<double>(strategy.batch_size(ranks)) / ranks;
  if (strategy.packs()) {
    constexpr double usual_fill = 0.9;
    const double needed = std::ceil(tokens / (usual_fill * static_cast<double>(strategy.batch.token_budget)));
    strategy.batch.accumulation = std::min(strategy.batch.accumulation, static_cast<int64_t>(needed));
    strategy.batch.wave = std::min(strategy.batch.wave, strategy.batch.accumulation);
  }
  strategy.batch.packed_samples = strategy.batch_size(ranks);
  const double each = tokens / static_cast<double>(strategy.batch.accumulation);
  // All samples of a micro-batch but the first find their common start computed.
  const double saved = lengths.shared_within + lengths.shared_between * std::max(0.0, 1 - lengths.mean / each);
  const double distinct = strategy.shares_prefixes ? std::clamp(1 - saved / lengths.mean, 0.01, 1.0) : 1;
  strategy.batch.token_budget = std::max<int64_t>(1, std::llround(each * distinct));
  // Attention costs the square of a row's length, so long rows count for more. It still runs on all tokens.
  strategy.batch.sequence_length = std::max<int64_t>(1, std::llround(lengths.mean_square / lengths.mean / distinct));
  return strategy;
}

std::vector<Rows> deal_step(const Samples& samples, int64_t first, int64_t end, const Strategy& strategy, int ranks,
                            const std::vector<Input>& inputs) {
  if (!strategy.packs() || first == end) return deal_in_order(samples, first, end, strategy, INT64_MAX);
  std::vector<ShapedSample> all;
  int64_t tokens = 0;
  for (int64_t place = first; place < end; ++place)
    tokens += all.emplace_back(shaped_sample(samples, place, strategy)).shape.tokens;
  sort_stably(all, [](const ShapedSample& sample) { return -sample.shape.tokens; });

  // A reproducible run must make the same micro-batches on any ranks.
  const int64_t round = strategy.reproducible ? 1 : ranks;
  const int64_t enough = round_up(divide_up(end - first, strategy.batch.micro_batch), round);
  std::optional<std::vector<Rows>> dealt;
  if (strategy.shares_prefixes) {
    constexpr int64_t tokens_per_least_saving = 16;  // Below that, even micro-batches are worth more.
    const std::vector<ShapedSample> sorted = sorted_by_start(all, samples, inputs);
    int64_t repeats = 0;
    for (const ShapedSample& sample : sorted) repeats += sample.repeats;
    if (repeats > tokens / tokens_per_least_saving) dealt = cut_evenly(sorted, strategy.batch.token_budget, round);
  }
  for (int64_t count = std::max<int64_t>(1, divide_up(tokens, strategy.batch.token_budget)); !dealt;
       count += 1 + count / 16) {
    count = std::min(enough, round_up(count, round));
    dealt = spread_over(count, all, strategy.batch.token_budget);
  }
  // Ranks wait for each other in every round, so a round gets micro-batches of like size. The largest of each goes to
  // the first and the last rank in turn.
  sort_stably(*dealt, [](const Rows& rows) { return -rows.tokens(); });
  for (int64_t start = round; start < std::ssize(*dealt); start += 2 * round)
    std::reverse(dealt->begin() + start, dealt->begin() + start + round);
  return std::move(*dealt);
}

std::vector<Rows> deal_in_order(const Samples& samples, int64_t first, int64_t end, const Strategy& strategy,
                                int64_t most) {
  std::vector<Rows> all;
  for (int64_t place = first; place < end; ++place) {
    const ShapedSample sample = shaped_sample(samples, place, strategy);
    const bool is_full =
        all.empty() || (strategy.packs() ? all.back().tokens() + sample.shape.tokens > strategy.batch.token_budget
                                         : std::ssize(all.back().samples) == strategy.batch.micro_batch);
    if (is_full && std::ssize(all) == most) break;
    append_sample(is_full ? all.emplace_back() : all.back(), sample);
  }
  return all;
}

}  // namespace shardwise
