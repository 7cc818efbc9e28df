// Which ranks share a host, and so have a fast link between them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace shardwise {

// Hosts are numbered in the order of their first ranks. Copies share their table.
class Hosts {
 public:
  // All ranks on one.
  Hosts() = default;
  // By rank. Equal labels mean one host.
  explicit Hosts(const std::vector<uint64_t>& labels);
  // Consecutive ranks fill one host after another.
  static Hosts filled(int ranks, int per_host);

  int count() const { return count_; }
  int of(int rank) const { return count_ > 1 ? (*by_rank_)[rank] : 0; }
  // All ranks, host after host.
  std::vector<int> in_order(int ranks) const;
  // The ranks on the host of `rank`, itself included.
  std::vector<int> beside(int rank, int ranks) const;

 private:
  std::shared_ptr<const std::vector<int>> by_rank_;
  int count_ = 1;
};

}  // namespace shardwise
