// Parameter-efficient fine-tuning, as a change to a finished model: some tensors are frozen, some of those are stored
// in NF4, and some linear layers get LoRA adapters. A family knows nothing of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

// A LoRA adapter turns y = W x into y = W x + scale() B A dropout(x), where A has `rank` rows.
struct Lora {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;  // rsLoRA

  float scale() const;
};

// One of transformers' linear modules in a block. Several may be fused into one matrix multiplication.
struct Projection {
  std::string name{};
  int64_t inputs = 0;
  int64_t outputs = 0;
  bool conv1d = false;  // files hold its weight as [inputs, outputs]

  // Fused experts are one parameter of this name: [experts, outputs, inputs], or if `inputs_first` the last two
  // swapped. Their adapters have `experts` times the rank. In A the expert's index is the slowest, and in B the
  // fastest.
  int64_t experts = 0;
  bool inputs_first = false;

  int64_t matrices() const { return std::max<int64_t>(1, experts); }
  std::string weight() const { return experts > 0 ? name : name + ".weight"; }
  std::string lora_a() const { return name + ".lora_A.weight"; }  // [rank, inputs]
  std::string lora_b() const { return name + ".lora_B.weight"; }  // [outputs, rank]
};

// The name of a language model's output table where it is not tied to the embedding.
constexpr const char* head_table_name = "lm_head.weight";

struct Tuning {
  std::set<std::string> frozen{};     // tensors
  std::set<std::string> quantized{};  // the frozen weights of projections. Each becomes [outputs, inputs]
  std::set<std::string> adapted{};    // projections
  Lora lora{};
  bool unties_head = false;  // a tied head gets a table of its own
};

// What a model's parameters say of themselves.
Tuning tuning_stated_in(const Model& model);

std::vector<Projection> projections_of(const Model& model);

// The parameters of `plain` keep their places, and new ones follow them. It refuses to treat the parts of a fused
// parameter differently where the unit cannot take it apart.
Model tuned(const Model& plain, const Tuning& tuning);

// A unit as tuned() is changing it.
struct UnitTuner {
  const Parameter& parameter(size_t slot) const { return model.parameters[unit.parameters[slot]]; }
  // Both mark the parameter as the tuning has it. add() returns its number within the unit.
  size_t add(Parameter added);
  void replace(size_t slot, Parameter replacement);

  Model& model;
  const Tuning& tuning;
  Unit::Traits unit;
  bool wants_input_gradient;  // an earlier unit is trained
};

// A second base class for a unit that can leave out the work for frozen parameters, or take adapters. Tuning leaves any
// other unit as it is.
class Tunable {
 public:
  virtual ~Tunable() = default;

  virtual std::vector<Projection> projections() const { return {}; }
  virtual std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const = 0;
};

}  // namespace shardwise
