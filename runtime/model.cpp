#include "runtime/model.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "runtime/error.h"

namespace shardwise {

int64_t Parameter::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

std::vector<Parameter> Parameter::tensors() const {
  if (parts.empty()) return {*this};
  std::vector<Parameter> all;
  for (const Part& part : parts) all.emplace_back(Parameter{part.name, shape}).shape.front() = part.rows;
  return all;
}

void Parameter::for_parts(int64_t first, int64_t count, const std::function<void(const PartRun&)>& visit) const {
  if (parts.empty()) return visit({0, first, 0, count});
  int64_t start = 0;
  for (size_t part = 0; part < parts.size(); ++part) {
    const int64_t end = start + parts[part].rows * (elements() / shape.front());
    const int64_t begin = std::max(first, start);
    if (begin < std::min(first + count, end))
      visit({part, begin - start, begin - first, std::min(first + count, end) - begin});
    start = end;
  }
}

std::vector<Parameter> tensors_of(const std::vector<Parameter>& parameters) {
  std::vector<Parameter> all;
  for (const Parameter& parameter : parameters) std::ranges::move(parameter.tensors(), back_inserter(all));
  return all;
}

int Model::add_parameter(Parameter parameter) {
  parameters.push_back(std::move(parameter));
  return static_cast<int>(parameters.size()) - 1;
}

int64_t Model::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.elements();
  return count;
}

int Model::block_count() const {
  return static_cast<int>(std::ranges::count_if(units, [](const auto& unit) { return unit->traits().is_block; }));
}

void Model::check() const {
  if (units.empty() || parameters.empty()) refuse("a model needs at least one unit and one parameter.");
  std::set<std::string> names;
  for (const Parameter& tensor : tensors_of(parameters)) {
    if (tensor.name.empty() || !names.insert(tensor.name).second) {
      refuse("the model has a parameter named \"{}\", but each needs a name of its own.", tensor.name);
    }
    if (tensor.shape.empty() || std::ranges::min(tensor.shape) < 1)
      refuse("the parameter {} has no elements.", tensor.name);
  }
  std::set<int> used;
  for (const auto& unit : units) {
    const Unit::Traits& traits = unit->traits();
    if (&unit != &units.back() && traits.output_width < 1)
      refuse("the unit \"{}\" needs an output_width.", traits.name);
    for (const int index : traits.parameters) {
      if (index < 0 || index >= std::ssize(parameters)) {
        refuse("the unit \"{}\" names parameter {}, but the model has {}.", traits.name, index, parameters.size());
      }
      used.insert(index);
    }
  }
  for (int index = 0; index < std::ssize(parameters); ++index) {
    if (!used.contains(index)) refuse("no unit of the model uses the parameter {}.", parameters[index].name);
  }
}

}  // namespace shardwise
