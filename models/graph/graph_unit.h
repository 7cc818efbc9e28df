// The Unit that runs a list of layers. Its memory, recomputation, backward pass and FLOPs all follow from the list.
#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "models/graph/schedule.h"

namespace shardwise {

class GraphUnit final : public Unit, public Tunable {
 public:
  GraphUnit(Traits traits, NodeList list) : Unit(std::move(traits)), list_(std::move(list)) {}

  const PassSchedule& schedule(Phase phase, Recompute level, Tail tail = Tail::whole, bool on_tree = false) const;
  const PassSchedule& schedule(const Storage& storage) const {
    Tail tail = storage.tile_tokens > 0 ? Tail::tiled : Tail::whole;
    if (storage.read_tokens > 0) tail = Tail::read;
    return schedule(storage.phase, storage.level, traits().is_block ? tail : Tail::whole, storage.expanded_tokens > 0);
  }

  void lay_out(Storage& storage) const override { schedule(storage).carve(storage); }
  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    return schedule(phase, level).flops_per_token(row_length);
  }
  double matmul_rows_per_token(Phase phase, Recompute level) const override {
    return schedule(phase, level).matmul_rows_per_token();
  }
  void forward(Pass& pass) const override { schedule(pass.storage).run(pass); }
  void backward(Pass& pass) const override { schedule(pass.storage).run(pass); }

  std::vector<Projection> projections() const override;
  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override;

 private:
  // A run uses few of the schedules, so each is made when it is first asked for.
  struct LazySchedule {
    std::once_flag made;
    std::unique_ptr<const PassSchedule> schedule;
  };

  NodeList list_;
  mutable std::array<std::array<std::array<LazySchedule, 6>, 5>, 3> schedules_;  // by phase, level, and tail with tree
};

}  // namespace shardwise
