#include "data/row_set.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "runtime/error.h"
#include "runtime/hash.h"
#include "runtime/kernels.h"
#include "runtime/text.h"

namespace shardwise {

RowSet::RowSet(const std::vector<Path>& paths, const DataOptions& options)
    : vocabulary_(options.vocabulary), length_(options.sequence_length) {
  for (const Path& path : paths) {
    const CachedFile& file = files_.emplace_back(path, options);
    starts_.push_back(starts_.back() + file.rows());
    for (int64_t number = 0; number < file.rows(); ++number) {
      const CachedFile::Row row = file.row(number);
      const SampleShape shape = shape_of(file, row);
      longest_ = std::max(longest_, shape.tokens);
      cut_rows_ += row.tokens > length_ + 1 ? 1 : 0;
      idle_rows_ += shape.targets == 0 ? 1 : 0;
      if (number % (1 << 17) == 0 || number + 1 == file.rows()) file.file().release(file.index());
    }
  }
  if (count() == 0) refuse("{}: has no rows.", paths.front().string());
  if (idle_rows_ == count()) {
    refuse(
        "{}: no row has a target within its first {} tokens (data.sequence_length + 1). Targets are an assistant's "
        "turns, a completion, or labels other than -100 after the first.",
        paths.front().string(), length_ + 1);
  }
}

std::pair<const CachedFile&, CachedFile::Row> RowSet::find(int64_t index) const {
  const auto number = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  const CachedFile& file = files_[number];
  const CachedFile::Row row = file.row(index - starts_[number]);
  if (file.index().size() > 1 << 20)
    file.file().release(file.index().substr((index - starts_[number]) * sizeof(row), 1));
  return {file, row};
}

std::vector<RowSet::Token> RowSet::tokens_of(const CachedFile& file, const CachedFile::Row& row) const {
  std::vector<Token> tokens(std::min<int64_t>(row.tokens, length_ + 1));
  const std::string_view bytes = file.tokens().substr(row.first * sizeof(Token), tokens.size() * sizeof(Token));
  std::ranges::copy(bytes, reinterpret_cast<char*>(tokens.data()));
  file.file().release(bytes);
  return tokens;
}

SampleShape RowSet::shape_of(const CachedFile& file, const CachedFile::Row& row) const {
  if (row.tokens <= length_ + 1) return {std::max(0, row.tokens - 1), row.targets};
  const std::vector<Token> kept = tokens_of(file, row);
  return {length_, length_ - std::ranges::count(kept.begin() + 1, kept.end(), no_target, &Token::label)};
}

SampleShape RowSet::shape(int64_t index) const {
  const auto [file, row] = find(index);
  return shape_of(file, row);
}

void RowSet::read(int64_t index, const NamedTensors& inputs) const {
  const auto [file, row] = find(index);
  const std::vector<Token> tokens = tokens_of(file, row);
  auto* ids = inputs["input_ids"].row<int32_t>();
  auto* targets = inputs["targets"].row<int32_t>();
  for (size_t at = 0; at + 1 < tokens.size(); ++at) {
    ids[at] = tokens[at].id;
    targets[at] = tokens[at + 1].label;
    if (ids[at] < 0 || std::max(ids[at], targets[at]) >= vocabulary_ || (targets[at] < 0 && targets[at] != no_target)) {
      refuse("{}: is damaged. Remove it.", file.file().path().string());
    }
  }
}

bool RowSet::has_text() const {
  return std::ranges::any_of(files_, [](const CachedFile& file) { return file.format() != RowFormat::input_ids; });
}

std::string RowSet::summary() const {
  std::set<std::string> formats;
  for (const CachedFile& file : files_) formats.emplace(name_of(file.format().value_or(RowFormat::text)));
  return fmt::format("{} of up to {} tokens, from {} of {}; {} cut, {} without a target", counted(count(), "row"),
                     longest_ + 1, counted(std::ssize(files_), "JSON file"),
                     listed({formats.begin(), formats.end()}, "and"), format_count(cut_rows_),
                     format_count(idle_rows_));
}

std::string RowSet::fingerprint() const {
  Hash hash;
  for (const CachedFile& file : files_)
    hash.add(sampled_hash(file.file(), file.tokens())).add(sampled_hash(file.file(), file.index()));
  return hash.digest();
}

}  // namespace shardwise
