#include "data/files/row_files.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {

RowFiles::RowFiles(const std::vector<Path>& paths, const DataOptions& options,
                   const std::function<void(const Place&)>& visit) {
  for (const Path& path : paths) {
    const CachedFile& file = files_.emplace_back(path, options);
    starts_.push_back(starts_.back() + file.rows());
    for (int64_t number = 0; number < file.rows(); ++number) {
      visit({file, number, file.row(number)});
      if (number % (1 << 17) == 0 || number + 1 == file.rows()) file.file().release(file.index());
    }
  }
  if (count() == 0) refuse("{}: has no rows.", paths.front().string());
}

RowFiles::Place RowFiles::find(int64_t index) const {
  const auto which = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  const CachedFile& file = files_[which];
  const int64_t number = index - starts_[which];
  const CachedFile::Row row = file.row(number);
  if (file.index().size() > 1 << 20) file.file().release(file.index().substr(number * sizeof(row), 1));
  return {file, number, row};
}

std::vector<RowFiles::Token> RowFiles::Place::tokens(int64_t most) const {
  std::vector<Token> all(std::min<int64_t>(row.tokens, most));
  const std::string_view bytes = file.tokens().substr(row.first * sizeof(Token), all.size() * sizeof(Token));
  std::ranges::copy(bytes, reinterpret_cast<char*>(all.data()));
  file.file().release(bytes);
  return all;
}

void RowFiles::Place::refuse_as_damaged() const { refuse("{}: is damaged. Remove it.", file.file().path().string()); }

std::string RowFiles::fingerprint() const {
  Hash hash;
  for (const CachedFile& file : files_)
    hash.add(sampled_hash(file.file(), file.tokens())).add(sampled_hash(file.file(), file.index()));
  return hash.digest();
}

}  // namespace shardwise
