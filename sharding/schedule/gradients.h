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
  // Extends the lifetime of the buffers that are still being reduced or copied. If their memory were reused at once,
  // the next pass would have to wait for those transfers, and nothing would overlap.
  void keep_in_flight();
  // The buffers that the next wave takes over from this wave.
  std::vector<Region> carried() const;

  // After the last wave, call complete_squares() and then update().
  void complete_squares();
  void update(const Region& device_result);

 protected:
  // A policy's hooks, called for each bucket of a unit: one unit ahead of its backward pass, after each backward pass,
  // and after the wave's last backward pass.
  virtual void prefetch(int /*bucket*/, int /*unit*/) {}
  virtual void after_micro_batch(int /*bucket*/, int /*unit*/) {}
  virtual void after_wave(int bucket, int unit, bool last_wave) = 0;
  // The sums that a policy keeps between waves, apart from `unsharded` and `owned`.
  virtual std::vector<Region> running_sums() const { return {}; }

  const Bucket& layout_of(int bucket) const { return job.layout.buckets[bucket]; }
  // Frees a buffer once the ops that already use it are done.
  void release(Region& region);
  // Whether the optimizer reads a bucket's gradient in fp32 on the device, so that it needs no copy.
  bool is_fp32_on_device(int bucket) const;
  // Between waves, offload_sum() moves a running sum to the optimizer's tier, in `type`. fetch() brings it back.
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
  // The reduce-scatter's scratch buffers, which last for one wave.
  Region outgoing_;
  Region incoming_;
  Region partial_;
  // By bucket: the offset and size of each tensor in `unsharded` that has been neither cleared nor written.
  std::vector<std::map<int64_t, int64_t>> unwritten_;
  std::vector<Region> in_flight_;
};

}  // namespace shardwise
