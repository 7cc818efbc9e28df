#include "data/row_set.h"

#include <algorithm>
#include <set>

#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"

namespace shardwise {

RowSet::RowSet(const std::vector<Path>& paths, const DataOptions& options)
    : vocabulary_(options.vocabulary),
      length_(options.row_length.value_or(options.sequence_length)),
      short_context_(options.short_context),
      rows_(paths, options, [&](const RowFiles::Place& place, int32_t first_target) {
        length_sums_.add(RowLengths::all_of(static_cast<double>(inputs_of(place.row.tokens))), 1);
        longest_ = std::max(longest_, inputs_of(place.row.tokens));
        const bool is_cut = place.row.tokens > length_ + 1;
        if (is_cut && !options.may_cut_rows) {
          refuse(
              "{}: row {} has {} tokens, but the model's context is {}.\nTo cut such rows, and lose their ends, set "
              "data.sequence_length to {}.{}",
              place.file.source().string(), place.number + 1, format_count(place.row.tokens), format_count(length_),
              length_,
              place.file.format() == RowFormat::text ? " To train on all of the text, set data.join_text to true."
                                                     : "");
        }
        cut_rows_ += is_cut ? 1 : 0;
        idle_rows_ += first_target > length_ ? 1 : 0;
      }) {
  if (idle_rows_ == count()) {
    refuse(
        "{}: no row has a target within its first {} tokens (data.sequence_length + 1). Targets are an assistant's "
        "turns, a completion, or labels other than -100 after the first.",
        paths.front().string(), length_ + 1);
  }
  if (options.notes != nullptr && 2 * cut_rows_ > count()) {
    options.notes->warn(
        fmt::format("{} of the {} in {}{} are cut at {} tokens, and so lose their ends. Raise data.sequence_length.",
                    format_count(cut_rows_), counted(count(), "row"), paths.front().string(),
                    paths.size() > 1 ? " and the files after it" : "", length_ + 1));
  }
}

// A row's last token is only a target. But LongRoPE picks its frequencies by a row's whole length, so the token is an
// input too where it takes the row beyond the short context.
int64_t RowSet::inputs_of(int64_t tokens) const {
  const bool needs_last = short_context_ > 0 && tokens == short_context_ + 1;
  return std::clamp<int64_t>(needs_last ? tokens : tokens - 1, 0, length_);
}

SampleShape RowSet::shape(int64_t index) const {
  const RowFiles::Place place = rows_.find(index);
  const auto shape = [](int64_t tokens, int64_t targets) {
    return SampleShape{tokens, targets, std::max<int64_t>(0, tokens - targets)};
  };
  if (place.row.tokens <= length_ + 1) return shape(inputs_of(place.row.tokens), place.row.targets);
  const std::vector<RowFiles::Token> kept = place.tokens(length_ + 1);
  return shape(length_, length_ - std::ranges::count(kept.begin() + 1, kept.end(), no_target, &RowFiles::Token::label));
}

void RowSet::read(int64_t index, const NamedTensors& inputs) const {
  const RowFiles::Place place = rows_.find(index);
  const std::vector<RowFiles::Token> tokens = place.tokens(length_ + 1);
  auto* ids = inputs["input_ids"].row<int32_t>();
  auto* targets = inputs["targets"].row<int32_t>();
  for (int64_t at = 0; at < inputs_of(place.row.tokens); ++at) {
    ids[at] = tokens[at].id;
    targets[at] = at + 1 < std::ssize(tokens) ? tokens[at + 1].label : no_target;
    if (ids[at] < 0 || std::max(ids[at], targets[at]) >= vocabulary_ || (targets[at] < 0 && targets[at] != no_target)) {
      place.file.refuse_as_damaged();
    }
  }
}

std::string RowSet::summary() const {
  std::set<std::string> formats;
  for (const CachedFile& file : rows_.files()) formats.emplace(name_of(file.format().value_or(RowFormat::text)));
  return fmt::format("{} of up to {} tokens, from {} of {}; {} cut, {} without a target", counted(count(), "row"),
                     longest_ + 1, rows_.describe_files(), listed({formats.begin(), formats.end()}, "and"),
                     format_count(cut_rows_), format_count(idle_rows_));
}

}  // namespace shardwise
