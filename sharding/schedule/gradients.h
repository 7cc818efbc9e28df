// A step's gradients, from the buffers that backward adds to, through their owners, to the update.
#pragma once

#include <map>
#include <vector>

#include "offload/optimizer.h"
#include "sharding/schedule/passes.h"

namespace shardwise {

// Stages 0 and 1 add up whole gradients on each rank, and reduce them once, in the last wave. With an offloaded
// optimizer, they wait on the host between waves.
// Stages 2 and 3 reduce in every wave, and only the owner's sum outlives it.
// With `reproducible`, every stage reduces each micro-batch's gradient alone. Owners add them in the order of the
// step's micro-batches, in one sum for each unit that writes the bucket.
class Gradients {
 public:
  // `squares` is an ExactSum on the device. It gets this rank's part of the squared norm.
  Gradients(PlanBuilder& builder, const Region& squares);

  // Gives one backward pass the whole fp32 gradients of its unit's buckets, and says which it is the first to write.
  void open(int unit, UnitMemory& memory);
  void after_pass(int unit);
  // After a wave's passes: reduces the buckets that no other unit of the wave will write.
  void close(int unit, bool last_wave);
  // After a forward visit. What was last sent off keeps its memory until here.
  void keep_in_flight();

  // After the last wave.
  void complete_squares();
  void update(const Region& device_result);

 private:
  void begin_whole(int bucket, int unit);
  void fetch_offloaded(int unit);
  void reduce(int bucket);
  void finish_in_order(int bucket);
  void fetch(Region& offloaded, int bucket);
  void reduce_scatter(const Bucket& bucket, const Region& sum, const Region& whole, bool accumulate);
  void add_squares(int bucket);

  PlanBuilder& builder_;
  const Job& job_;
  OptimizerOps optimizer_;
  bool keeps_whole_;
  Region squares_;
  Region host_squares_;
  Region outgoing_;  // the comm stream's scratch, for one wave
  Region incoming_;
  std::vector<Region> whole_;  // by bucket: what this rank's backward has added up
  std::vector<std::map<int64_t, int64_t>>
      unwritten_;                                 // by bucket: the offset and size of each tensor not cleared there
  std::vector<Region> owned_;                     // by bucket: the sum over all ranks, of this rank's share
  std::vector<std::map<int, Region>> by_writer_;  // by bucket and unit: with `reproducible`, what becomes that sum
  std::vector<Region> in_flight_;
};

}  // namespace shardwise
