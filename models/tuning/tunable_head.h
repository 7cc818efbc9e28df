// A head from make_language_head() that tuning can untie, and whose FLOPs leave out what is frozen.
#pragma once

#include <memory>
#include <utility>

#include "runtime/tuning.h"

namespace shardwise {

class TunableHead final : public TunableUnit {
 public:
  // Training takes three `products`: for the logits, and for the gradients of the table and of the states.
  TunableHead(Traits traits, std::shared_ptr<const Unit> head, int products = 3)
      : TunableUnit(std::move(traits)), head_(std::move(head)), products_(products) {}

  void lay_out(Storage& storage) const override { head_->lay_out(storage); }
  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    return (phase == Phase::backward ? products_ : 1) * head_->flops_per_token(Phase::forward, level, row_length);
  }
  void forward(Pass& pass) const override { head_->forward(pass); }
  void backward(Pass& pass) const override { head_->backward(pass); }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    const size_t table = tuner.unit.parameters.size() - 1;
    if (tuner.tuning.unties_head) {
      const Parameter own{.name = head_table_name, .shape = tuner.parameter(table).shape};
      tuner.unit.parameters.pop_back();
      tuner.add(own);
    }
    bool to_states = tuner.wants_input_gradient;
    for (size_t slot = 0; slot < table; ++slot) to_states = to_states || !tuner.parameter(slot).frozen;
    return std::make_shared<TunableHead>(tuner.unit, head_,
                                         1 + (to_states ? 1 : 0) + (tuner.parameter(table).frozen ? 0 : 1));
  }

 private:
  std::shared_ptr<const Unit> head_;
  int products_;
};

}  // namespace shardwise
