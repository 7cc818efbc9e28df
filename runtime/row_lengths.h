// How long the samples of a set are, for predicting the time of a step. Memory follows from the longest alone.
#pragma once

namespace shardwise {

struct RowLengths {
  // Adds `share` of the samples, all of which have these `lengths` on average.
  void add(const RowLengths& lengths, double share) {
    mean += share * lengths.mean;
    mean_square += share * lengths.mean_square;
  }
  static RowLengths all_of(double length) { return {length, length * length}; }

  bool operator==(const RowLengths&) const = default;

  double mean = 0;         // 0 if they are not known
  double mean_square = 0;  // summed over a sample's rows
  // With shared prefixes: the tokens of a sample that its own rows share, and those that it shares with other samples.
  double shared_within = 0;
  double shared_between = 0;
};

}  // namespace shardwise
