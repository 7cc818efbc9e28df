// DPO's reference model. One evaluation pass scores every pair that the run will take, so no second model is ever in
// memory. The scores are kept in the cache, by the content of the model and of each pair.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <unordered_map>

#include "launch/output/reporter.h"
#include "launch/spec/run_spec.h"
#include "sharding/engine.h"

namespace shardwise {

class ReferenceScores {
 public:
  // Every rank calls it. If any pair of the `sets` is not in the cache, it loads the reference's weights into the
  // engine.
  ReferenceScores(const RunSpec& spec, const std::vector<const Samples*>& sets, Engine& engine,
                  Communicator& communicator, const Reporter& reporter);

  // Whether the engine now has the weights that the run starts from.
  bool has_loaded_start() const { return has_loaded_start_; }
  // The samples, with the scores in their input "label". The result points to this and to them.
  std::unique_ptr<const Samples> added_to(const Samples& samples) const;

 private:
  using Table = std::unordered_map<uint64_t, std::array<float, 2>>;  // by the hash of a pair's ids

  Table scores_;
  bool has_loaded_start_ = false;
};

}  // namespace shardwise
