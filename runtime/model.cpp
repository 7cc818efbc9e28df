#include "runtime/model.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"
#include "runtime/objective.h"

namespace shardwise {

int64_t Parameter::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

int Model::add_parameter(Parameter parameter) {
  parameters.push_back(std::move(parameter));
  return static_cast<int>(parameters.size()) - 1;
}

void Model::add_term(const LossTerm& term) {
  const auto known = std::ranges::find(terms, term.name, &LossTerm::name);
  if (known == terms.end()) return terms.push_back(term);
  expect(*known == term, "a model has two loss terms of one name, with different divisors or weights");
}

void Model::set_objective(std::shared_ptr<const Objective> its_objective) {
  expect(!objective && !units.empty(), "a model takes one objective, after its other units");
  for (const Input& input : its_objective->inputs()) {
    if (std::ranges::count(inputs, input.name, &Input::name) == 0) inputs.push_back(input);
  }
  const std::vector<LossTerm> of_units(terms.begin() + 1, terms.end());
  terms = its_objective->terms();
  expect(!terms.empty(), "an objective has no loss term");
  for (const LossTerm& term : of_units) add_term(term);
  std::shared_ptr<const Unit> head = its_objective->make_head(*this);
  units.push_back(std::move(head));
  objective = std::move(its_objective);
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

std::vector<AttentionKind> Model::attention_kinds() const {
  std::vector<AttentionKind> kinds;
  if (head_size > 0) kinds.push_back({heads, head_group, head_size});
  for (const auto& unit : units) {
    for (const AttentionKind& kind : unit->traits().attention) {
      if (std::ranges::count(kinds, kind) == 0) kinds.push_back(kind);
    }
  }
  return kinds;
}

AttentionKind Model::largest_attention() const {
  AttentionKind largest;
  for (const AttentionKind& kind : attention_kinds()) {
    largest.heads = std::max(largest.heads, kind.heads);
    largest.group = std::max(largest.group, kind.group);
    largest.head_size = std::max(largest.head_size, kind.head_size);
  }
  return largest;
}

int64_t Model::short_context() const {
  int64_t longest = 0;
  for (const auto& unit : units) longest = std::max(longest, unit->traits().short_context);
  return longest;
}

const TermSum& Pass::term(std::string_view name) const {
  const auto found = std::ranges::find(terms, name, &TermSum::name);
  if (found == terms.end()) throw std::logic_error(fmt::format(R"(the model has no loss term named "{}")", name));
  return *found;
}

void Pass::add_to_term(std::string_view name, const Tensor& values) const {
  if (ExactSum* sum = term(name).sum) kernels.add_sum(sum, values);
}

int64_t rows_seen(const Model& model, const Unit& unit, size_t slot) {
  const std::vector<int>& indices = unit.traits().parameters;
  const Parameter& parameter = model.parameters[indices[slot]];
  const int64_t rows = parameter.shape.empty() ? 1 : parameter.elements() / parameter.shape.back();
  const Head* head = slot + 1 == indices.size() ? as_head(unit) : nullptr;
  return head != nullptr ? round_up(rows, head->table_rows_multiple()) : rows;
}

}  // namespace shardwise
