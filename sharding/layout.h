// Tensor fusion: parameters lie in a few flat buckets, each padded to equal, aligned shards.
// Gradients and the optimizer's state mirror the buckets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/optimizer.h"

namespace shardwise {

struct Bucket {
  struct Entry {
    int parameter = 0;
    int64_t offset = 0;
    int64_t count = 0;  // zeros follow, up to the next entry
  };

  std::string name{};
  std::vector<Entry> entries{};  // Parameters with weight decay come first.
  int64_t shard = 0;             // elements per rank
  int64_t elements = 0;          // of all shards, padding included
  int first_unit = 0;            // the lowest unit that uses it, whose backward pass comes last
  bool frozen = false;           // A bucket's parameters are all frozen or not, and all quantised or not.
  bool quantized = false;
  bool stays_packed = false;          // Its units dequantise it by themselves.
  bool needs_whole_matrices = false;  // The optimizer's MatrixRule updates it.

  // The layout of an array with one value for each `block` elements of this bucket.
  Bucket in_blocks(int64_t block) const;

  // Calls visit(parameter, first element in it, offset from `first`, count) for each tensor in a range of the bucket.
  template <class Visit>
  void for_runs(int64_t first, int64_t count, const Visit& visit) const {
    for (const Entry& entry : entries) {
      const int64_t begin = std::max(first, entry.offset);
      const int64_t end = std::min(first + count, entry.offset + entry.count);
      if (begin < end) visit(entry.parameter, begin - entry.offset, begin - first, end - begin);
    }
  }
};

// Where a unit finds its parameters.
struct UnitLayout {
  struct Slot {
    int bucket = 0;  // an index into `buckets` below
    int64_t offset = 0;
    int64_t rows = 0;  // with the padding that this unit asks for
    int64_t columns = 0;
    bool overwrites = false;  // this unit can write the gradient without reading it
    bool frozen = false;
    bool is_packed = false;  // this unit gets its Nf4Blocks

    int64_t elements() const { return rows * columns; }
  };

  std::vector<int> buckets{};
  std::vector<int> trained_buckets{};  // the entries of `buckets` that are not frozen
  std::vector<Slot> slots{};
};

struct Layout {
  std::vector<Bucket> buckets{};  // in order of first use
  std::vector<UnitLayout> units{};
  int first_trained_unit = 0;  // backward stops here
};

// With fusion, a bucket holds the parameters of one unit, or of several small ones. Without, it holds one tensor.
// Trained, frozen and quantised parameters never share a bucket, and those of a MatrixRule have their own too.
// `apart` keeps units and tied weights out of each other's buckets, so that a backward pass fills whole buckets.
Layout lay_out(const Model& model, int ranks, bool fusion, bool apart = false, const Optimizer* optimizer = nullptr,
               bool multiplies_nf4 = false);

}  // namespace shardwise
