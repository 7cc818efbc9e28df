#include "data/scored_set.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "data/rows/scored_rows.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

bool is_scored_target(const RowFiles::Token& token) { return (token.label & ScoredSample::is_target) != 0; }

}  // namespace

ScoredSet::ScoredSet(const std::vector<Path>& paths, const DataOptions& options)
    : task_(options.task),
      vocabulary_(options.vocabulary),
      token_types_(options.token_types),
      classes_(options.classes),
      rows_(paths, options, [&](const RowFiles::Place& place, int32_t first_end) {
        const std::array lengths{inputs_of(first_end - ScoredSample::header), inputs_of(place.row.tokens - first_end)};
        if (lengths[0] < 1 || lengths[1] < (task_ == RowTask::classification ? 0 : 1)) place.file.refuse_as_damaged();
        for (const int64_t length : lengths) length_sums_.add(RowLengths::all_of(static_cast<double>(length)), 1);
        longest_row_ = std::max({longest_row_, lengths[0], lengths[1]});
        longest_sample_ = std::max(longest_sample_, lengths[0] + lengths[1]);
      }) {
  for (const CachedFile& file : rows_.files()) notes_.add(file.notes());
  if (options.for_training && notes_.labels.missing > 0) {
    refuse("{}: {} no label, which the task classification needs to train. Name the field in data.columns.label.{}",
           paths.front().string(),
           notes_.labels.missing == 1 ? "1 row has" : counted(notes_.labels.missing, "row") + " have",
           notes_.labels.missing == count() ? "\nRows without labels are for the task causal_lm." : "");
  }
}

std::vector<std::span<const RowFiles::Token>> ScoredSet::rows_in(const Tokens& sample) const {
  const auto first = sample.begin() + ScoredSample::header;
  if (task_ == RowTask::classification) return {{first, sample.end()}};
  const auto second =
      std::find_if(first, sample.end(), [](const auto& token) { return (token.label & ScoredSample::is_second) != 0; });
  return {{first, second}, {second, sample.end()}};
}

// GLUE's test sets have the class -1 in place of none.
float ScoredSet::label_of(const Tokens& sample) const {
  const auto kind = static_cast<ScoredSample::Value>(sample[0].id);
  const auto bits = std::bit_cast<uint64_t>(std::array{sample[0].label, sample[1].label});
  if (kind == ScoredSample::Value::none) return NAN;
  if (kind == ScoredSample::Value::name) return static_cast<float>(classes_->by_name.at(bits));
  const auto number = static_cast<float>(std::bit_cast<double>(bits));
  return task_ == RowTask::classification && !classes_->is_regression && number < 0 ? NAN : number;
}

SampleShape ScoredSet::shape(int64_t index) const {
  const Tokens sample = rows_.find(index).tokens(INT64_MAX);
  const auto rows = rows_in(sample);
  SampleShape shape{.targets = std::isnan(label_of(sample)) ? 0 : 1};
  for (const auto row : rows) shape.tokens += shape.row_lengths.emplace_back(inputs_of(std::ssize(row)));
  if (task_ != RowTask::dpo) return shape;
  shape.targets = std::ranges::count_if(rows[0].subspan(1), is_scored_target);
  shape.masked = shape.tokens - shape.targets - std::ranges::count_if(rows[1].subspan(1), is_scored_target);
  return shape;
}

void ScoredSet::read(int64_t index, const NamedTensors& inputs) const {
  const RowFiles::Place place = rows_.find(index);
  const Tokens sample = place.tokens(INT64_MAX);
  const Tensor& labels = inputs["label"];
  std::fill_n(labels.row<float>(), labels.rows, 0.0F);
  *labels.row<float>() = label_of(sample);
  auto* ids = inputs["input_ids"].row<int32_t>();
  auto* targets = task_ == RowTask::dpo ? inputs["targets"].row<int32_t>() : nullptr;
  auto* types = token_types_ > 0 ? inputs["token_type_ids"].row<int32_t>() : nullptr;
  for (const auto row : rows_in(sample)) {
    for (const auto [id, flags] : row) {
      if (id < 0 || id >= vocabulary_ || flags < 0 || flags / ScoredSample::type >= std::max<int64_t>(1, token_types_))
        place.file.refuse_as_damaged();
    }
    for (int64_t at = 0; at < inputs_of(std::ssize(row)); ++at) {
      *ids++ = row[at].id;
      if (targets != nullptr) *targets++ = is_scored_target(row[at + 1]) ? row[at + 1].id : no_target;
      if (types != nullptr) *types++ = row[at].label / ScoredSample::type;
    }
  }
}

std::string ScoredSet::summary() const {
  const bool has_pairs = task_ != RowTask::classification;
  const int64_t others = has_pairs ? notes_.dropped_rows : notes_.labels.missing;
  return fmt::format("{} of up to {} tokens, from {} of {}; {} cut, {} {}",
                     counted(count(), has_pairs ? "pair" : "row"), longest_row_ + (task_ == RowTask::dpo ? 1 : 0),
                     rows_.describe_files(), name_of(rows_.files().front().format().value_or(RowFormat::text)),
                     format_count(notes_.cut_rows), format_count(others),
                     has_pairs ? "left out for their length" : "without a label");
}

}  // namespace shardwise
