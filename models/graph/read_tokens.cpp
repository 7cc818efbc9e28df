#include "models/graph/read_tokens.h"

#include <algorithm>
#include <span>
#include <utility>

#include "models/graph/whole_rows.h"

namespace shardwise {
namespace {

using Copies = std::map<int, Value>;  // by the index of the value that has all tokens

// The indices of the values that steps touch.
struct Touched {
  explicit Touched(std::span<const Step> steps) {
    for (const Step& step : steps) {
      for (const std::vector<Value>* values : {&step.reads, &step.reusable, &step.writes}) {
        for (const Value value : *values) {
          if (!value) continue;
          if (all.insert(value.index).second && values != &step.writes) read_first.insert(value.index);
        }
      }
    }
  }

  std::set<int> all, read_first;
};

Step gather(const Copies& entering, Value keys, int first_gradient) {
  Step step{.writes = {keys}};
  for (const auto& [index, copy] : entering) {
    step.reads.push_back({index});
    step.writes.push_back(copy);
  }
  step.call = [=](const Frame& f) {
    const ReadRows& read = f.pass.batch.read;
    const int64_t tokens = f.pass.storage.tokens;
    const auto entries = [&](Value copy) { return one_row_each(f[copy], tokens).row_range(0, read.rows.rows); };
    f.pass.kernels.embed(entries(keys), Tensor::dense(f.pass.batch.noise_keys.data, DType::fp32, tokens, 2), read.rows,
                         /*accumulate=*/false);
    for (const auto& [index, copy] : entering) {
      const Tensor all = one_row_each(f[{index}], tokens);
      if (index >= first_gradient) {
        f.pass.kernels.sum_rows(entries(copy), all, read.to_entries);
      } else {
        f.pass.kernels.embed(entries(copy), all, read.rows, /*accumulate=*/false);
      }
    }
  };
  return step;
}

Step scatter(const Copies& leaving) {
  Step step;
  for (const auto& [index, copy] : leaving) {
    step.reads.push_back(copy);
    step.writes.push_back({index});
  }
  step.call = [=](const Frame& f) {
    const int64_t tokens = f.pass.storage.tokens;
    for (const auto& [index, copy] : leaving) {
      f.pass.kernels.sum_rows(one_row_each(f[{index}], tokens), one_row_each(f[copy], tokens),
                              f.pass.batch.read.to_rows);
    }
  };
  return step;
}

void use_copies(Step& step, const Copies& copies, Value keys, const std::vector<ValueShape>& shapes) {
  struct Cut {
    Value seen, held;
    int64_t rows_per_token;
  };
  std::vector<Cut> cuts;
  for (std::vector<Value>* values : {&step.reads, &step.reusable, &step.writes}) {
    for (Value& value : *values) {
      if (!value || shapes[value.index].fixed_rows > 0) continue;
      const Value held = copies.contains(value.index) ? copies.at(value.index) : value;
      cuts.push_back({std::exchange(value, held), held, shapes[held.index].rows_per_token});
    }
  }
  step.reads.push_back(keys);
  step.call = [=, call = std::move(step.call)](const Frame& f) {
    const int64_t entries = f.pass.storage.read_tokens;
    Frame listed = f;
    for (const Cut& cut : cuts) listed.tensors[cut.seen.index] = f[cut.held].row_range(0, entries * cut.rows_per_token);
    const Tensor all_keys =
        std::exchange(f.pass.batch.noise_keys, Tensor::dense(f[keys].data, DType::uint64, entries, 1));
    call(listed);
    f.pass.batch.noise_keys = all_keys;
  };
}

}  // namespace

void keep_to_read_tokens(std::vector<Step>& steps, const TokenWiseSteps& range, std::vector<ValueShape>& shapes) {
  const std::span within = std::span(steps).subspan(range.begin, range.end - range.begin);
  const auto make = [&](ValueShape shape) {
    shapes.push_back(shape);
    return Value{static_cast<int>(shapes.size()) - 1};
  };
  const Touched inside(within);
  const Touched later{std::span(steps).subspan(range.end)};
  Copies entering;
  Copies leaving;
  for (const int index : inside.all) {
    if (range.own_values.contains(index)) continue;
    if (inside.read_first.contains(index)) {
      entering[index] = make(shapes[index]);
    } else if (index == range.result.index || later.all.contains(index)) {
      leaving[index] = make(shapes[index]);
    }
  }
  Copies all = entering;
  all.insert(leaving.begin(), leaving.end());
  const Value keys = make({2, DType::fp32});
  for (Step& step : within) use_copies(step, all, keys, shapes);
  steps.insert(steps.begin() + static_cast<ptrdiff_t>(range.end), scatter(leaving));
  steps.insert(steps.begin() + static_cast<ptrdiff_t>(range.begin), gather(entering, keys, range.first_gradient));
}

}  // namespace shardwise
