#include "runtime/check/model_check.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "runtime/error.h"
#include "runtime/weights.h"

namespace shardwise {
namespace {

void check_parameters(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    if (parameter.shape.empty() || std::ranges::min(parameter.shape) < 1)
      refuse("the parameter {} has no elements.", parameter.name);
    int64_t rows = 0;
    if (parameter.quantized && !parameter.frozen)
      refuse("the parameter {} is quantized, but not frozen.", parameter.name);
    for (const Parameter::Part& part : parameter.parts) rows += part.rows;
    if (!parameter.parts.empty() && rows != parameter.shape.front())
      refuse("the parameter {} has {} rows, but its parts have {}.", parameter.name, parameter.shape.front(), rows);
  }
  std::set<std::string> names;
  for (const Parameter& tensor : tensors_of(parameters)) {
    if (tensor.name.empty() || !names.insert(tensor.name).second)
      refuse("the model has a parameter named \"{}\", but each needs a name of its own.", tensor.name);
  }
}

void check_inputs(const std::vector<Input>& inputs) {
  std::set<std::string> names;
  for (const Input& input : inputs) {
    if (!names.insert(input.name).second) refuse("the model has two inputs named \"{}\".", input.name);
    if (input.columns < 1) refuse("the input \"{}\" has no columns.", input.name);
  }
}

// A term's name becomes a key in metrics.jsonl, and a part of a file's name for csv_monitor.
void check_terms(const std::vector<LossTerm>& terms) {
  if (terms.empty()) refuse("a model needs at least one loss term.");
  std::set<std::string> taken{"step",   "grad_norm", "lr",         "tokens_per_s", "epoch",
                              "tokens", "elapsed_s", "loss_scale", "skipped"};
  if (terms.front().name != "loss") taken.insert("loss");
  const bool counts_in_passes = std::ranges::count(terms, Divisor::second_term, &LossTerm::divisor) > 0;
  const auto has_weight = [](const LossTerm& term) { return term.weight != 0; };
  if (counts_in_passes && (terms.front().divisor != Divisor::second_term || terms.size() < 2 ||
                           std::any_of(terms.begin() + 1, terms.end(), has_weight)))
    refuse("Divisor::second_term is for the first loss term, and needs a second. No later term may have a weight.");
  for (const LossTerm& term : terms) {
    const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    if (term.name.empty() || !std::ranges::all_of(term.name, is_plain) || term.name.starts_with("eval_") ||
        !taken.insert(term.name).second)
      refuse(R"(the loss term "{}" needs a name of letters, digits and _ that no other metric has.)", term.name);
  }
}

}  // namespace

void check_model(const Model& model) {
  const auto& units = model.units;
  const std::vector<Parameter>& parameters = model.parameters;
  if (units.empty() || parameters.empty()) refuse("a model needs at least one unit and one parameter.");
  check_parameters(parameters);
  check_inputs(model.inputs);
  check_terms(model.terms);
  std::set<int> used;
  for (const auto& unit : units) {
    if (!unit) refuse("unit {} of the model is null.", &unit - units.data());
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
