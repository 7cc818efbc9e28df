#include "data/answer_set.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"

namespace shardwise {

AnswerSet::AnswerSet(const std::vector<Path>& paths, const DataOptions& options)
    : vocabulary_(options.vocabulary),
      token_types_(options.token_types),
      rows_(paths, options, [&](const RowFiles::Place& place, int32_t first_target) {
        if (place.row.tokens > options.row_length.value_or(options.sequence_length)) {
          refuse(
              "{}: row {} has {} tokens, but data.sequence_length, or the model's context, is {}. Cut its passage into "
              "windows, as examples/squad.py does.",
              place.file.source().string(), place.number + 1, place.row.tokens,
              options.row_length.value_or(options.sequence_length));
        }
        length_sums_.add(RowLengths::all_of(static_cast<double>(place.row.tokens)), 1);
        longest_ = std::max<int64_t>(longest_, place.row.tokens);
        known_rows_ += first_target != CachedFile::never ? 1 : 0;
      }) {
  if (options.for_training && known_rows_ == 0) {
    refuse("{}: no row has start_positions and end_positions, so there is nothing to train on.",
           paths.front().string());
  }
}

SampleShape AnswerSet::shape(int64_t index) const {
  const RowFiles::Place place = rows_.find(index);
  return {place.row.tokens, place.file.read_first_targets(place.number, 1).front() != CachedFile::never ? 2 : 0};
}

void AnswerSet::read(int64_t index, const NamedTensors& inputs) const {
  const RowFiles::Place place = rows_.find(index);
  const std::vector<RowFiles::Token> tokens = place.tokens(longest_);
  auto* ids = inputs["input_ids"].row<int32_t>();
  auto* types = inputs["token_type_ids"].row<int32_t>();
  auto* answer = inputs["answer"].row<int32_t>();
  std::fill_n(answer, 2 * tokens.size(), no_target);
  for (int32_t at = 0; at < std::ssize(tokens); ++at) {
    const auto [id, label] = tokens[at];
    ids[at] = id;
    types[at] = label / AnswerLabel::type;
    if (id < 0 || id >= vocabulary_ || label < 0 || types[at] >= token_types_) place.file.refuse_as_damaged();
    if ((label & AnswerLabel::starts) != 0) answer[0] = at;
    if ((label & AnswerLabel::ends) != 0) answer[1] = at;
  }
}

std::string AnswerSet::summary() const {
  return fmt::format("{} of up to {} tokens, from {}; {} without start_positions and end_positions",
                     counted(count(), "row"), longest_, rows_.describe_files(), format_count(count() - known_rows_));
}

}  // namespace shardwise
