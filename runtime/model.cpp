#include "runtime/model.h"

#include <algorithm>
#include <numeric>

namespace shardwise {

int64_t Parameter::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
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

int64_t Model::trained_parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.frozen ? 0 : parameter.elements();
  return count;
}

int Model::block_count() const {
  return static_cast<int>(std::ranges::count_if(units, [](const auto& unit) { return unit->traits().is_block; }));
}

}  // namespace shardwise
