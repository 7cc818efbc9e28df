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
  const bool keeps_tail = options.keeps_tail && std::ranges::any_of(files_, &TokenFile::has_text);
  targets_ = keeps_tail ? starts_.back() - 1 : (starts_.back() - 1) / length_ * length_;
  if (targets_ <= 0) {
    refuse("{}{}: has {}, but one sample takes {}{}.", paths.front().string(),
           paths.size() > 1 ? " with the files after it" : "", counted(starts_.back(), "token"),
           keeps_tail ? 2 : length_ + 1, keeps_tail ? "" : " (data.sequence_length + 1). Lower it, or bring more data");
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

SampleShape TokenStream::shape(int64_t index) const {
  const int64_t length = std::min(length_, targets_ - index * length_);
  return {length, length};
}

void TokenStream::read(int64_t index, const NamedTensors& inputs) const {
  const int64_t length = shape(index).tokens;
  std::vector<int32_t> window(length + 1);
  read_tokens(index * length_, window);
  std::copy_n(window.begin(), length, inputs["input_ids"].row<int32_t>());
  std::copy_n(window.begin() + 1, length, inputs["targets"].row<int32_t>());
}

void TokenStream::visit_rows(const RowVisitor& visit) const {
  for (const TokenFile& file : files_) {
    if (const CachedFile* cached = file.cached())
      cached->visit_hashes([&](int64_t /*row*/, uint64_t hash) { visit(within_stream, hash); });
  }
}

bool TokenStream::is_worth_showing() const { return std::ranges::any_of(files_, &TokenFile::has_text); }

std::string TokenStream::fingerprint(Coverage coverage) const {
  Hash hash;
  for (const TokenFile& file : files_) hash.add(file.fingerprint(coverage));
  return hash.digest();
}

std::string TokenStream::summary() const {
  constexpr std::array names{"text file", "JSON text file", "table", "uint16 file", "llm.c shard", "Megatron file"};
  std::vector<std::string> kinds;
  for (size_t format = 0; format < names.size(); ++format) {
    const auto files = std::ranges::count(files_, static_cast<TokenFile::Format>(format), &TokenFile::format);
    if (files > 0) kinds.push_back(counted(files, names[format]));
  }
  const int64_t left_over = starts_.back() - 1 - targets_;
  std::string tail = left_over > 0 ? fmt::format("; {} left over", counted(left_over, "token")) : "";
  if (targets_ % length_ != 0) tail = fmt::format("; the last has {}", targets_ % length_);
  return fmt::format("{} of {} tokens, from {}{}{}", counted(count(), "sample"), length_, listed(kinds, "and"),
                     as_bytes_ ? " (text as bytes)" : "", tail);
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
