// A step's gradients: the buffers that backward writes, their reduce-scatter to the ranks that own them, the global
// norm, and the optimizer step. When to reduce is left to the policies in gradient_policies.h.
#pragma once

#include <map>
#include <vector>

#include "offload/gradient_store.h"
#include "sharding/schedule/passes.h"

namespace shardwise {

// Two ExactSums on the device, which get this rank's part of the squared gradient norm.
struct Squares {
  Region of_device{};
  Region of_host{};
};

class Gradients {
 public:
  Gradients(PlanBuilder& its_builder, const Squares& squares);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  virtual ~Gradients() = default;

  // Before each backward pass. It gives the pass the unsharded fp32 gradients of its unit's buckets, and says which of
  // their tensors the pass is the first to write.
  void open(int unit, UnitMemory& memory);
  void after_pass(int unit);
  // After all of a wave's backward passes through a unit.
  void close(int unit, bool last_wave);
  // Buffers that were last sent off keep their memory up to here. If it were reused at once, the next pass would have
  // to wait for their transfers, and nothing would overlap.
  void keep_in_flight();
  // Between waves: all that the next one takes over.
  std::vector<Region> carried() const;

  // After the last wave, in this order.
  void complete_squares();
  void update(const Region& device_result);

 protected:
  // A policy's part, for each bucket of a unit: in time for its next backward pass, after one, and after a wave's.
  virtual void prefetch(int /*bucket*/, int /*unit*/) {}
  virtual void after_micro_batch(int /*bucket*/, int /*unit*/) {}
  virtual void after_wave(int bucket, int unit, bool last_wave) = 0;
  // The sums that a policy keeps between waves, apart from `unsharded` and `owned`.
  virtual std::vector<Region> running_sums() const { return {}; }

  const Bucket& layout_of(int bucket) const { return job.layout.buckets[bucket]; }
  // Gives up a buffer once the ops that have been added for it are done.
  void release(Region& region);
  // Whether the optimizer takes a bucket's gradient as backward makes it: in fp32 on the device.
  bool stays_as_it_is(int bucket) const;
  // Moves a running sum to the optimizer's tier between waves, in `type`, and back.
  void offload_sum(Region& sum, int bucket, DType type, Stream made_on);
  void fetch(Region& sum, int bucket);

  // sum += this rank's slot of the sum of a team's `unsharded`. An absent sum starts at zero.
  void add_reduced(int bucket, const Team& team, Region& sum);
  // Reduces `whole` within its own memory, and passes the result to give_to_optimizer().
  void reduce_in_place(int bucket, const Team& team, const Region& whole, bool last_wave);
  // Stores `sum` as the optimizer's gradient, or adds it to that. In the last wave it also counts towards the norm.
  void give_to_optimizer(int bucket, const Region& sum, bool last_wave);
  void add_squares(int bucket, const Region& sum);

  PlanBuilder& builder;
  const Job& job;
  std::vector<Region> unsharded;  // by bucket: what this rank's backward passes have added up
  std::vector<Region> owned;      // by bucket: this rank's share of the sum over all ranks

 private:
  void begin_unsharded(int bucket, int unit);
  void reduce_scatter(int bucket, const Team& team, const Region& sum, const Region& whole, bool accumulate);
  Stream sum_stream() const { return job.ranks > 1 ? Stream::comm : Stream::compute; }

  GradientStore store_;
  std::vector<int64_t> stores_;  // by bucket: how often a running sum has been stored, which is once a wave
  Squares squares_;
  Region host_squares_;
  Region outgoing_;  // these three are the comm stream's scratch memory, for one wave
  Region incoming_;
  Region partial_;
  // By bucket: the offset and size of each tensor in `unsharded` that has been neither cleared nor written.
  std::vector<std::map<int64_t, int64_t>> unwritten_;
  std::vector<Region> in_flight_;
};

}  // namespace shardwise
