#include "data/files/row_files.h"

#include <algorithm>

#include "data/files/table.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {

RowFiles::RowFiles(const std::vector<Path>& paths, const DataOptions& options,
                   const std::function<void(const Place&, int32_t)>& visit) {
  constexpr int64_t step = 1 << 16;
  for (const Path& path : paths) {
    const CachedFile& file = files_.emplace_back(path, options);
    starts_.push_back(starts_.back() + file.rows());
    for (int64_t first = 0; first < file.rows(); first += step) {
      const int64_t count = std::min(step, file.rows() - first);
      const std::vector<CachedFile::Row> rows = file.read_rows(first, count);
      const std::vector<int32_t> first_targets = file.read_first_targets(first, count);
      for (int64_t at = 0; at < count; ++at) visit({file, first + at, rows[at]}, first_targets[at]);
    }
  }
  if (count() > 0) return;
  const bool are_too_long = files_.front().notes().dropped_rows > 0;
  refuse("{}: {}", paths.front().string(),
         are_too_long ? "every pair is too long. Raise max_length or data.sequence_length." : "has no rows.");
}

RowFiles::Place RowFiles::find(int64_t index) const {
  const auto which = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  const int64_t number = index - starts_[which];
  return {files_[which], number, files_[which].read_rows(number, 1).front()};
}

std::vector<RowFiles::Token> RowFiles::Place::tokens(int64_t most) const {
  std::vector<Token> all(std::min<int64_t>(row.tokens, most));
  file.file().read_at(file.tokens().offset + row.first * int64_t{sizeof(Token)},
                      std::as_writable_bytes(std::span(all)));
  return all;
}

std::string RowFiles::describe_files() const {
  const bool has_table =
      std::ranges::any_of(files_, [](const CachedFile& file) { return table_kind(file.source()).has_value(); });
  return counted(std::ssize(files_), has_table ? "file" : "JSON file");
}

RowLengths RowFiles::mean_of(const RowLengths& sums) const {
  RowLengths mean;
  mean.add(sums, 1 / static_cast<double>(count()));
  return mean;
}

std::string RowFiles::fingerprint(Coverage coverage) const {
  Hash hash;
  for (const CachedFile& file : files_) {
    for (const CachedFile::Part part : {file.tokens(), file.index()}) hash.add(file.digest_of(part, coverage));
  }
  return hash.digest();
}

void RowFiles::visit_hashes(const std::function<void(int64_t, uint64_t)>& visit) const {
  for (size_t which = 0; which < files_.size(); ++which)
    files_[which].visit_hashes([&](int64_t row, uint64_t hash) { visit(starts_[which] + row, hash); });
}

}  // namespace shardwise
