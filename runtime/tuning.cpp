#include "runtime/tuning.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"
#include "runtime/weights.h"

namespace shardwise {
namespace {

// By its first part.
Parameter marked(Parameter parameter, const Tuning& tuning) {
  const std::string& name = parameter.tensor_name(0);
  parameter.frozen = tuning.frozen.contains(name);
  parameter.quantized = tuning.quantized.contains(name);
  return parameter;
}

void check_parts_are_alike(const Parameter& parameter, const Tuning& tuning) {
  int64_t start = 0;
  for (const Parameter& tensor : tensors_of({parameter})) {
    if (tuning.frozen.contains(tensor.name) != parameter.frozen) {
      refuse("{} and {} are parts of one parameter of this model, so freeze both or neither.",
             parameter.parts.front().name, tensor.name);
    }
    if (parameter.quantized && start % Nf4Block::elements != 0)
      refuse("{} is quantized, but does not start at a multiple of {} elements.", tensor.name, Nf4Block::elements);
    start += tensor.elements();
  }
}

}  // namespace

float Lora::scale() const {
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(alpha / (rank_stabilized ? std::sqrt(divisor) : divisor));
}

Tuning tuning_stated_in(const Model& model) {
  Tuning tuning;
  for (const Parameter& tensor : tensors_of(model.parameters)) {
    if (tensor.frozen) tuning.frozen.insert(tensor.name);
    if (tensor.quantized) tuning.quantized.insert(tensor.name);
  }
  return tuning;
}

std::vector<Projection> projections_of(const Model& model) {
  std::vector<Projection> all;
  for (const auto& unit : model.units) {
    if (const auto* tunable = dynamic_cast<const Tunable*>(unit.get()))
      std::ranges::move(tunable->projections(), std::back_inserter(all));
  }
  return all;
}

size_t UnitTuner::add(Parameter added) {
  unit.parameters.push_back(model.add_parameter(marked(std::move(added), tuning)));
  return unit.parameters.size() - 1;
}

void UnitTuner::replace(size_t slot, Parameter replacement) {
  model.parameters[unit.parameters[slot]] = marked(std::move(replacement), tuning);
}

Model tuned(const Model& plain, const Tuning& tuning) {
  Model model = plain;
  for (Parameter& parameter : model.parameters) parameter = marked(parameter, tuning);
  bool earlier_unit_trains = false;
  for (std::shared_ptr<const Unit>& unit : model.units) {
    UnitTuner tuner{model, tuning, unit->traits(), earlier_unit_trains};
    if (const auto* tunable = dynamic_cast<const Tunable*>(unit.get())) {
      tuner.unit.skips_absent_gradients = true;
      unit = tunable->tuned(tuner);
    }
    const auto trains = [&](int index) { return !model.parameters[index].frozen; };
    earlier_unit_trains = earlier_unit_trains || std::ranges::any_of(unit->traits().parameters, trains);
  }
  for (const Parameter& parameter : model.parameters) check_parts_are_alike(parameter, tuning);
  return model;
}

}  // namespace shardwise
