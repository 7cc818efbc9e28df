#include "data/joined_set.h"

#include <algorithm>

#include "runtime/io/hash.h"

namespace shardwise {

JoinedSet::JoinedSet(Datasets parts) : parts_(std::move(parts)) {
  for (const auto& part : parts_) starts_.push_back(starts_.back() + part->count());
}

size_t JoinedSet::part_at(int64_t index) const {
  return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
}

SampleShape JoinedSet::shape(int64_t index) const {
  const size_t part = part_at(index);
  return parts_[part]->shape(index - starts_[part]);
}

void JoinedSet::read(int64_t index, const NamedTensors& inputs) const {
  const size_t part = part_at(index);
  parts_[part]->read(index - starts_[part], inputs);
}

int64_t JoinedSet::longest_sample() const {
  int64_t longest = 0;
  for (const auto& part : parts_) longest = std::max(longest, part->longest_sample());
  return longest;
}

double JoinedSet::share_of(size_t part) const {
  return static_cast<double>(parts_[part]->count()) / static_cast<double>(count());
}

RowLengths JoinedSet::lengths() const {
  RowLengths all;
  for (size_t part = 0; part < parts_.size(); ++part) all.add(parts_[part]->lengths(), share_of(part));
  return all;
}

std::string JoinedSet::summary() const {
  std::string text;
  for (const auto& part : parts_) text += (text.empty() ? "" : "\n") + part->summary();
  return text;
}

std::string JoinedSet::fingerprint(Coverage coverage) const {
  Hash hash;
  for (const auto& part : parts_) hash.add(part->fingerprint(coverage));
  return hash.digest();
}

// Which of a part's samples the run reads is not known here, so each is checked whole.
void JoinedSet::check(const Samples& /*run*/, int rank, int ranks) const {
  for (const auto& part : parts_) part->check(*part, rank, ranks);
}

}  // namespace shardwise
