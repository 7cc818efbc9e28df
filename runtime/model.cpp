#include "runtime/model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "runtime/random.h"

namespace shardwise {
namespace {

// Box and Muller's transform.
std::array<float, 2> normal_pair(uint64_t bits) {
  const float uniform = (static_cast<float>(bits >> 32) + 1) * 0x1p-32F;
  const float angle = static_cast<float>(bits & 0xffffff) * (2 * std::numbers::pi_v<float> * 0x1p-24F);
  const float radius = std::sqrt(-2 * std::log(uniform));
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

}  // namespace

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

void read_in_runs(const WeightSource& source, int parameter, int64_t elements, const WeightSink& sink) {
  std::vector<float> values(std::min<int64_t>(elements, 1 << 18));
  for (int64_t first = 0; first < elements; first += std::ssize(values)) {
    const std::span run(values.data(), std::min(std::ssize(values), elements - first));
    source(parameter, first, run);
    sink(parameter, first, run);
  }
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

WeightSource fresh_weights(const Model& model, uint64_t seed) {
  return [&model, root = root_key(seed, Draw::weights)](int index, int64_t first, std::span<float> values) {
    const Parameter& parameter = model.parameters[index];
    const uint64_t key = child_key(root, index);
    std::array<float, 2> pair{};
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t element = first + i;
      if (i == 0 || element % 2 == 0) pair = normal_pair(child_key(key, element / 2));
      values[i] = parameter.mean + parameter.deviation * pair[element % 2];
      if (parameter.zero_row >= 0 && element / parameter.shape.back() == parameter.zero_row) values[i] = 0;
    }
  };
}

}  // namespace shardwise
