#include "runtime/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numbers>

#include "runtime/cpu/thread_pool.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

float uniform_in(uint64_t bits) { return (static_cast<float>(bits >> 32) + 1) * 0x1p-32F; }

// Box and Muller's transform.
std::array<float, 2> normal_pair(uint64_t bits) {
  const float uniform = uniform_in(bits);
  const float angle = static_cast<float>(bits & 0xffffff) * (2 * std::numbers::pi_v<float> * 0x1p-24F);
  const float radius = std::sqrt(-2 * std::log(uniform));
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

void draw_weights(const Parameter& parameter, uint64_t key, int64_t first, std::span<float> values) {
  if (parameter.from_uniform != nullptr) {
    for (float& value : values) value = parameter.from_uniform(uniform_in(child_key(key, first++)));
    return;
  }
  std::array<float, 2> pair{};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t element = first + i;
    if (i == 0 || element % 2 == 0) pair = normal_pair(child_key(key, element / 2));
    values[i] = parameter.mean + parameter.deviation * pair[element % 2];
    if (parameter.zero_row >= 0 && element / parameter.shape.back() == parameter.zero_row) values[i] = 0;
  }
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
    for (const auto& [name, rows] : parameter.parts) {
      all.push_back(
          {.name = name, .shape = parameter.shape, .frozen = parameter.frozen, .quantized = parameter.quantized});
      all.back().shape.front() = rows;
    }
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

TensorSources by_tensor(const std::vector<Parameter>& parameters, const WeightSource& source) {
  const auto shared = std::make_shared<const WeightSource>(source);
  TensorSources tensors;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    int64_t start = 0;
    for (const Parameter& tensor : tensors_of({parameters[index]})) {
      tensors[tensor.name] = [=](int64_t first, std::span<float> values) { (*shared)(index, start + first, values); };
      start += tensor.elements();
    }
  }
  return tensors;
}

WeightSource by_parameter(const std::vector<Parameter>& parameters, const TensorSources& tensors) {
  std::vector<std::vector<TensorSource>> parts(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    for (const Parameter& tensor : tensors_of({parameters[index]})) parts[index].push_back(tensors.at(tensor.name));
  }
  return [parameters, parts](int index, int64_t first, std::span<float> values) {
    for_parts(parameters[index], first, std::ssize(values),
              [&](const PartRun& run) { parts[index][run.part](run.first, values.subspan(run.offset, run.count)); });
  };
}

// A run of the transpose is a band of columns, of which it takes a piece from every row.
TensorSource transposed(TensorSource source, int64_t rows, int64_t columns) {
  return [source = std::move(source), rows, columns](int64_t first, std::span<float> values) {
    const int64_t first_column = first / rows;
    std::vector<float> piece(divide_up(first + std::ssize(values), rows) - first_column);
    for (int64_t row = 0; row < rows; ++row) {
      source(row * columns + first_column, piece);
      for (int64_t i = 0; i < std::ssize(piece); ++i) {
        const int64_t place = (first_column + i) * rows + row - first;
        if (place >= 0 && place < std::ssize(values)) values[place] = piece[i];
      }
    }
  };
}

WeightSource fresh_weights(const Model& model, uint64_t seed, int threads) {
  return [&model, root = root_key(seed, Draw::weights), pool = std::make_shared<ThreadPool>(threads)](
             int index, int64_t first, std::span<float> values) {
    constexpr int64_t run = 1 << 13;
    pool->run(divide_up(std::ssize(values), run), [&](int64_t number, int /*worker*/) {
      const std::span rest = values.subspan(number * run);
      draw_weights(model.parameters[index], child_key(root, index), first + number * run,
                   rest.first(std::min(run, std::ssize(rest))));
    });
  };
}

}  // namespace shardwise
