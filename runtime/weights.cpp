#include "runtime/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "runtime/numerics/random.h"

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

void read_in_runs(const WeightSource& source, int parameter, int64_t elements, const WeightSink& sink) {
  std::vector<float> values(std::min<int64_t>(elements, 1 << 18));
  for (int64_t first = 0; first < elements; first += std::ssize(values)) {
    const std::span run(values.data(), std::min(std::ssize(values), elements - first));
    source(parameter, first, run);
    sink(parameter, first, run);
  }
}

std::vector<Parameter> tensors_of(const std::vector<Parameter>& parameters) {
  std::vector<Parameter> all;
  for (const Parameter& parameter : parameters) {
    if (parameter.parts.empty()) all.push_back(parameter);
    for (const auto& [name, rows] : parameter.parts) all.emplace_back(Parameter{name, parameter.shape}).shape[0] = rows;
  }
  return all;
}

void for_parts(const Parameter& parameter, int64_t first, int64_t count,
               const std::function<void(const PartRun&)>& visit) {
  if (parameter.parts.empty()) return visit({0, first, 0, count});
  int64_t start = 0;
  for (size_t part = 0; part < parameter.parts.size(); ++part) {
    const int64_t end = start + parameter.parts[part].rows * (parameter.elements() / parameter.shape.front());
    const int64_t begin = std::max(first, start);
    if (begin < std::min(first + count, end))
      visit({part, begin - start, begin - first, std::min(first + count, end) - begin});
    start = end;
  }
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
