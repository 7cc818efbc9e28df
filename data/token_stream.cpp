#include "data/token_stream.h"

#include <algorithm>
#include <array>

#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {

TokenStream::TokenStream(const std::vector<Path>& paths, const DataOptions& options)
    : length_(options.sequence_length) {
  for (const Path& path : paths) starts_.push_back(starts_.back() + files_.emplace_back(path, options).count());
  as_bytes_ = std::ranges::any_of(files_, &TokenFile::has_text) && options.tokenizer().is_bytes();
  if (starts_.back() <= length_) {
    refuse("{}{}: has {}, but one sample takes {} (data.sequence_length + 1). Lower it, or bring more data.",
           paths.front().string(), paths.size() > 1 ? " with the files after it" : "", counted(starts_.back(), "token"),
           length_ + 1);
  }
}

void TokenStream::read_tokens(int64_t first, std::span<int32_t> ids) const {
  while (!ids.empty()) {
    const auto file = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
    const int64_t count = std::min(std::ssize(ids), starts_[file + 1] - first);
    files_[file].read(first - starts_[file], ids.first(count));
    ids = ids.subspan(count);
    first += count;
  }
}

void TokenStream::read(int64_t index, const NamedTensors& inputs) const {
  std::vector<int32_t> window(length_ + 1);
  read_tokens(index * length_, window);
  std::copy_n(window.begin(), length_, inputs["input_ids"].row<int32_t>());
  std::copy_n(window.begin() + 1, length_, inputs["targets"].row<int32_t>());
}

bool TokenStream::is_worth_showing() const { return std::ranges::any_of(files_, &TokenFile::has_text); }

std::string TokenStream::fingerprint() const {
  Hash hash;
  for (const TokenFile& file : files_) hash.add(file.fingerprint());
  return hash.digest();
}

std::string TokenStream::summary() const {
  constexpr std::array names{"text file", "JSON text file", "table", "uint16 file", "llm.c shard", "Megatron file"};
  std::vector<std::string> kinds;
  for (size_t format = 0; format < names.size(); ++format) {
    const auto files = std::ranges::count(files_, static_cast<TokenFile::Format>(format), &TokenFile::format);
    if (files > 0) kinds.push_back(counted(files, names[format]));
  }
  return fmt::format("{} of {} tokens, from {}{}", counted(count(), "sample"), length_, listed(kinds, "and"),
                     as_bytes_ ? " (text as bytes)" : "");
}

void TokenStream::check(const Samples& run, int rank, int ranks) const {
  if (std::ranges::none_of(files_, &TokenFile::can_exceed_vocabulary)) return;
  constexpr int64_t quickly_read = int64_t{1} << 28;
  const int64_t tokens = starts_.back();
  if (tokens > quickly_read && run.count() < count() / 16) {
    std::vector<int32_t> ids(length_);
    const Tensor into = Tensor::dense(ids.data(), DType::int32, length_, 1);
    for (int64_t place = rank; place < run.count(); place += ranks)
      run.read(place, {{{"input_ids", into}, {"targets", into}}});
    return;
  }
  std::vector<int32_t> ids(std::min<int64_t>(tokens, 1 << 20));
  const int64_t end = tokens * (rank + 1) / ranks;
  for (int64_t first = tokens * rank / ranks; first < end; first += std::ssize(ids)) {
    read_tokens(first, std::span(ids).first(std::min(std::ssize(ids), end - first)));
  }
}

}  // namespace shardwise
