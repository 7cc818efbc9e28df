// Which rank transforms each matrix of a MatrixRule, and in which round.
#pragma once

#include <vector>

#include "sharding/job.h"

namespace shardwise {

struct OwnedMatrix {
  int64_t elements() const { return rows * columns; }

  int bucket = 0;
  int64_t offset = 0;  // in the bucket
  int64_t rows = 0;
  int64_t columns = 0;
  double flops = 0;
  int owner = 0;      // a rank
  int64_t place = 0;  // among the elements that its owner gets in the round
};

// Consecutive buckets, with enough matrices to keep all ranks busy. Only a few rounds are in memory at once.
struct MatrixRound {
  std::vector<int> buckets{};
  std::vector<OwnedMatrix> matrices{};
  int64_t most_owned = 0;  // elements, of any rank
};

// Every rank computes the same. It is empty without a MatrixRule.
std::vector<MatrixRound> assign_matrices(const Job& job);

struct MatrixWork {
  int64_t matrices = 0;
  double flops = 0;          // of a step, over all ranks
  double busiest_flops = 0;  // of one rank
};
MatrixWork matrix_work(const Job& job);

}  // namespace shardwise
