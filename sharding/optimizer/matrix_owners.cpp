#include "sharding/optimizer/matrix_owners.h"

#include <algorithm>

#include "runtime/sorting.h"
#include "runtime/weights.h"

namespace shardwise {
namespace {

void add_matrices(MatrixRound& round, const Job& job, int bucket) {
  round.buckets.push_back(bucket);
  for (const Bucket::Entry& entry : job.layout.buckets[bucket].entries) {
    int64_t offset = entry.offset;
    for (const Parameter& tensor : tensors_of({job.model.parameters[entry.parameter]})) {
      const int64_t rows = tensor.shape.end()[-2];
      const int64_t columns = tensor.shape.back();
      for (const int64_t end = offset + tensor.elements(); offset < end; offset += rows * columns)
        round.matrices.push_back({bucket, offset, rows, columns, job.optimizer->matrix_rule()->flops(rows, columns)});
    }
  }
}

bool keeps_ranks_busy(const MatrixRound& round, int ranks) {
  constexpr int largest_for_each_rank = 2;
  double all = 0;
  double largest = 0;
  for (const OwnedMatrix& matrix : round.matrices) {
    all += matrix.flops;
    largest = std::max(largest, matrix.flops);
  }
  return all >= largest_for_each_rank * ranks * largest;
}

// Each matrix, the costliest first, goes to the rank with the least work in the step so far.
void choose_owners(MatrixRound& round, std::vector<double>& loads) {
  sort_stably(round.matrices, [](const OwnedMatrix& matrix) { return -matrix.flops; });
  std::vector<int64_t> owned(loads.size());
  for (OwnedMatrix& matrix : round.matrices) {
    matrix.owner = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    matrix.place = std::exchange(owned[matrix.owner], owned[matrix.owner] + round_up(matrix.elements(), 64));
    loads[matrix.owner] += matrix.flops;
  }
  round.most_owned = std::ranges::max(owned);
}

}  // namespace

std::vector<MatrixRound> assign_matrices(const Job& job) {
  std::vector<MatrixRound> rounds;
  for (int bucket = 0; bucket < std::ssize(job.layout.buckets); ++bucket) {
    if (!job.layout.buckets[bucket].needs_whole_matrices) continue;
    if (rounds.empty() || keeps_ranks_busy(rounds.back(), job.ranks)) rounds.emplace_back();
    add_matrices(rounds.back(), job, bucket);
  }
  std::vector<double> loads(job.ranks);
  for (MatrixRound& round : rounds) choose_owners(round, loads);
  return rounds;
}

MatrixWork matrix_work(const Job& job) {
  MatrixWork work;
  std::vector<double> loads(job.ranks);
  for (const MatrixRound& round : assign_matrices(job)) {
    for (const OwnedMatrix& matrix : round.matrices) {
      ++work.matrices;
      work.flops += matrix.flops;
      loads[matrix.owner] += matrix.flops;
    }
  }
  work.busiest_flops = std::ranges::max(loads);
  return work;
}

}  // namespace shardwise
