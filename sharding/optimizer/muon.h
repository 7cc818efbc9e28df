// Muon: the matrices of the blocks step along their orthogonalised momentum, and all other tensors get AdamW.
#pragma once

#include "sharding/optimizer/adamw.h"

namespace shardwise {

// The names are torch.optim.Muon's.
struct MuonSettings {
  double momentum = 0.95;
  bool nesterov = true;
  int ns_steps = 5;
  bool matches_adamw = false;  // adjust_lr_fn is match_rms_adamw
  AdamSettings adam{};         // Its weight decay and its groups hold for the matrices too.
};

std::shared_ptr<const Optimizer> make_muon(const MuonSettings& settings, const Model& model);

}  // namespace shardwise
