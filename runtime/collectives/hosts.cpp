#include "runtime/collectives/hosts.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace shardwise {

Hosts::Hosts(const std::vector<uint64_t>& labels) {
  std::unordered_map<uint64_t, int> numbers;
  std::vector<int> by_rank;
  by_rank.reserve(labels.size());
  for (const uint64_t label : labels)
    by_rank.push_back(numbers.emplace(label, static_cast<int>(numbers.size())).first->second);
  by_rank_ = std::make_shared<const std::vector<int>>(std::move(by_rank));
  count_ = std::max(1, static_cast<int>(numbers.size()));
}

Hosts Hosts::filled(int ranks, int per_host) {
  std::vector<uint64_t> labels(ranks);
  for (int rank = 0; rank < ranks; ++rank) labels[rank] = rank / per_host;
  return Hosts(labels);
}

std::vector<int> Hosts::in_order(int ranks) const {
  std::vector<int> next(count_ + 1);  // by host: where its next rank goes
  for (int rank = 0; rank < ranks; ++rank) ++next[of(rank) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<int> order(ranks);
  for (int rank = 0; rank < ranks; ++rank) order[next[of(rank)]++] = rank;
  return order;
}

std::vector<int> Hosts::beside(int rank, int ranks) const {
  std::vector<int> found;
  for (int other = 0; other < ranks; ++other) {
    if (of(other) == of(rank)) found.push_back(other);
  }
  return found;
}

}  // namespace shardwise
