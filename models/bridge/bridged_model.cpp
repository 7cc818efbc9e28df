#include "models/bridge/bridged_model.h"

#include "models/bridge/bridged_unit.h"
#include "models/unit_graph.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

class BridgedObjective final : public Objective {
 public:
  BridgedObjective(std::string name, std::vector<LossTerm> terms, std::shared_ptr<const Unit> head)
      : name_(std::move(name)), terms_(std::move(terms)), head_(std::move(head)) {}

  std::string name() const override { return name_; }
  // A program's own batches reach its module directly.
  std::vector<Input> inputs() const override {
    return name_ == causal_lm_task ? std::vector<Input>{{"input_ids"}, {"targets"}} : std::vector<Input>{};
  }
  std::vector<LossTerm> terms() const override { return terms_; }
  std::shared_ptr<const Unit> make_head(Model& /*model*/) const override { return head_; }

 private:
  std::string name_;
  std::vector<LossTerm> terms_;
  std::shared_ptr<const Unit> head_;
};

std::vector<LossTerm> outlined_terms(const Json& outline) {
  const std::map<std::string, Divisor> divisors{{"targets", Divisor::targets},
                                                {"tokens", Divisor::tokens},
                                                {"rows", Divisor::rows},
                                                {"second_term", Divisor::second_term}};
  std::vector<LossTerm> terms;
  for (const Json& term : outline.at("terms"))
    terms.push_back({term.at("name"), divisors.at(term.at("divisor")), term.at("weight")});
  return terms;
}

Model outlined_model(const std::shared_ptr<const BridgedModule>& module, const Json& outline) {
  Model model;
  for (const Json& one : outline.at("parameters")) {
    model.add_parameter(
        {.name = one.at("name"), .shape = one.at("shape"), .frozen = one.at("frozen"), .is_table = one.at("is_table")});
  }
  const std::shared_ptr<BridgedChain> chain = make_chain(module, outline);
  std::vector<std::shared_ptr<const Unit>> units;
  for (const Json& unit : outline.at("units")) {
    units.push_back(make_bridged_unit(chain, model, static_cast<int>(units.size()),
                                      {.name = unit.at("name"),
                                       .parameters = unit.at("parameters"),
                                       .output_width = unit.at("output_width"),
                                       .is_block = unit.at("is_block")}));
  }
  if (const Json& head = outline.at("head"); !head.is_null()) {
    const std::vector<int64_t>& shape = model.parameters.at(head.at("table")).shape;
    units.push_back(
        make_head_without_norm(head.at("table"), shape.back(), shape.front(), {head.at("scale"), head.at("cap")}));
  }
  model.units.assign(units.begin(), units.end() - 1);
  model.set_objective(std::make_shared<BridgedObjective>(outline.at("task"), outlined_terms(outline), units.back()));
  return model;
}

}  // namespace

ModelDescription describe_bridged_module(const std::shared_ptr<const BridgedModule>& module) {
  const Json outline = module->outline();
  ModelDescription description{.model = outlined_model(module, outline),
                               .config = outline.at("config"),
                               .vocabulary = outline.at("vocabulary"),
                               .context = outline.at("context"),
                               .bridged = module,
                               .other_tied = outline.at("other_tied")};
  if (!outline.at("end_token").is_null()) description.end_token = outline["end_token"];
  if (outline.at("ties_head")) description.tied_head = token_table;
  const Model& model = description.model;
  description.summary = fmt::format("{} with {} parameters in {}, run by {}", outline.at("name").get<std::string>(),
                                    format_count(model.parameter_count()), counted(model.block_count(), "block"),
                                    outline.at("libraries").get<std::string>());
  return description;
}

ModelDescription describe_bridged_model(const Bridge& bridge, const std::optional<Path>& config,
                                        ModelOverrides overrides, ModuleRequest request) {
  const Json stored = config ? read_json_object(*config) : Json::object();
  for (const auto& [key, entry] : overrides) {
    if (!stored.contains(key)) request.overrides.push_back(key);
  }
  request.config = ConfigFile(config, std::move(overrides)).values();
  request.is_fresh = !config;
  return describe_bridged_module(bridge.build(request));
}

WeightSource bridged_fresh_weights(const ModelDescription& description, uint64_t seed) {
  return [&description, seed](int parameter, int64_t first, std::span<float> values) {
    description.bridged->read(description.model.parameters[parameter].name, seed, first, values);
  };
}

}  // namespace shardwise
