// The keys `freeze`, `lora` and `quantization`: which of a model's tensors they mean, and whether they go together.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/inputs/model_source.h"
#include "models/hf/folder.h"

namespace shardwise {

struct TuningSpec : Tuning {
  std::vector<std::string> freeze{};
  std::optional<AdapterConfig> adapter{};  // as it will be saved
  AdapterConfig stated_adapter{};          // the adapter before "all-linear" is expanded
};

// Where the config is silent, what was trained before decides. `stored` is null for a fresh base, and for `plan`.
TuningSpec read_tuning(const Settings& settings, const ModelDescription& description, const ModelSource& source,
                       const StoredWeights* stored, Mode mode);

// LoRA on all projections, for the advice when a full fine-tune does not fit.
Tuning usual_lora(const ModelDescription& description, int64_t rank);
// The same tuning with all its frozen projections in NF4.
Tuning with_nf4(Tuning tuning, const Model& plain);

}  // namespace shardwise
