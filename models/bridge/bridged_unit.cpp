#include "models/bridge/bridged_unit.h"

#include <algorithm>
#include <cmath>

namespace shardwise {

struct BridgedChain {
  struct Measurement {
    int64_t row_length = 0;
    Json units{};
  };

  // A measurement takes seconds, so that of the longest rows also serves for shorter rows.
  const Json& footprint(const std::string& tuning, int unit, DType type, int64_t row_length, bool recomputes) {
    Measurement& known = measurements[{tuning, type, recomputes}];
    if (known.row_length < row_length) known = {row_length, module->footprints(tuning, type, row_length, recomputes)};
    latest_type = type;
    return known.units.at(unit);
  }

  std::shared_ptr<const BridgedModule> module;
  std::vector<std::pair<int, Projection>> projections{};  // each with the index of its weight
  std::vector<int> first_users{};                         // by parameter: the first unit that reads it
  int units = 0;                                          // that PyTorch runs
  bool has_own_head = false;                              // The loss is PyTorch's, and no built-in head follows.
  std::vector<std::string> terms{};                       // that the module knows of, in its order
  std::map<std::tuple<std::string, DType, bool>, Measurement> measurements{};
  DType latest_type = DType::fp32;
};

namespace {

// PyTorch can recompute a block only as a whole.
bool recomputes_at(Recompute level) { return level >= Recompute::products; }

std::string tuning_text(const Tuning& tuning) {
  return json_text(Json{{"frozen", tuning.frozen},
                        {"quantized", tuning.quantized},
                        {"adapted", tuning.adapted},
                        {"rank", tuning.lora.rank},
                        {"alpha", tuning.lora.alpha},
                        {"dropout", tuning.lora.dropout},
                        {"rank_stabilized", tuning.lora.rank_stabilized},
                        {"unties_head", tuning.unties_head}});
}

// A block that runs several times has one adapter for all of them.
void add_once(UnitTuner& tuner, const Parameter& added) {
  const std::vector<Parameter>& all = tuner.model.parameters;
  const auto known = std::ranges::find(all, added.name, &Parameter::name);
  if (known != all.end()) return tuner.unit.parameters.push_back(static_cast<int>(known - all.begin()));
  tuner.add(added);
}

class BridgedUnit final : public Unit, public Tunable {
 public:
  BridgedUnit(Traits traits, std::shared_ptr<BridgedChain> chain, int index, const Model& model, const Tuning& tuning)
      : Unit(std::move(traits)), chain_(std::move(chain)), index_(index), tuning_(tuning_text(tuning)) {
    for (const int parameter : this->traits().parameters) names_.push_back(model.parameters[parameter].name);
  }

  std::vector<Projection> projections() const override {
    std::vector<Projection> own;
    for (const auto& [weight, projection] : chain_->projections) {
      if (chain_->first_users[weight] == index_) own.push_back(projection);
    }
    return own;
  }

  std::shared_ptr<const Unit> tuned(UnitTuner& tuner) const override {
    if (tuner.tuning.unties_head && chain_->has_own_head && is_last()) {
      const Parameter own{
          .name = head_table_name, .shape = tuner.parameter(tuner.unit.parameters.size() - 1).shape, .is_table = true};
      tuner.unit.parameters.pop_back();
      tuner.add(own);
    }
    for (const auto& [weight, projection] : chain_->projections) {
      if (!tuner.tuning.adapted.contains(projection.name) || std::ranges::count(traits().parameters, weight) == 0)
        continue;
      const int64_t rank = tuner.tuning.lora.rank * projection.matrices();
      add_once(tuner, {.name = projection.lora_a(), .shape = {rank, projection.inputs}});
      add_once(tuner, {.name = projection.lora_b(), .shape = {projection.outputs, rank}});
    }
    return std::make_shared<BridgedUnit>(tuner.unit, chain_, index_, tuner.model, tuner.tuning);
  }

  void lay_out(Storage& storage) const override {
    carve_sums(storage);
    const Json& footprint =
        chain_->footprint(tuning_, index_, storage.type, storage.longest_row, recomputes_at(storage.level));
    const auto bytes = [&](const char* name) {
      const auto [fixed, per_token] = footprint.at(name).get<std::pair<double, double>>();
      return static_cast<int64_t>(std::ceil(fixed + per_token * static_cast<double>(storage.tokens)));
    };
    storage.outside_scratch = bytes(storage.phase == Phase::backward ? "backward_scratch" : "forward_scratch");
    (storage.phase == Phase::evaluate ? storage.outside_scratch : storage.outside_saved) += bytes("saved");
  }

  double flops_per_token(Phase phase, Recompute level, int64_t row_length) const override {
    const Json& footprint = chain_->footprint(tuning_, index_, chain_->latest_type, row_length, /*recomputes=*/false);
    const auto flops = [&](const char* name) {
      const auto [fixed, per_key] = footprint.at(name).get<std::pair<double, double>>();
      return fixed + per_key * static_cast<double>(row_length);
    };
    if (phase != Phase::backward) return flops("forward_flops");
    const bool runs_forward = recomputes_at(level) || (is_last() && chain_->has_own_head);
    return flops("backward_flops") + (runs_forward ? flops("forward_flops") : 0);
  }

  void forward(Pass& pass) const override { run(pass); }
  void backward(Pass& pass) const override { run(pass); }

 private:
  bool is_last() const { return index_ + 1 == chain_->units; }

  std::vector<Tensor> carve_sums(Storage& storage) const {
    std::vector<Tensor> sums(is_last() ? chain_->terms.size() : 0);
    for (Tensor& sum : sums) sum = storage.scratch.take(DType::fp32, 1, 1);
    return sums;
  }

  void run(Pass& pass) const {
    const std::vector<Tensor> sums = carve_sums(pass.storage);
    for (const Tensor& sum : sums) pass.kernels.zero(sum);
    Pass own = pass;  // A built-in head may have added terms.
    own.terms.clear();
    for (const std::string& name : chain_->terms) own.terms.push_back(pass.term(name));
    chain_->module->run({tuning_, index_, recomputes_at(pass.storage.level), names_, own, sums});
    for (size_t term = 0; term < sums.size(); ++term) pass.add_to_term(chain_->terms[term], sums[term]);
  }

  std::shared_ptr<BridgedChain> chain_;
  int index_;
  std::string tuning_;
  std::vector<std::string> names_;
};

}  // namespace

std::shared_ptr<BridgedChain> make_chain(std::shared_ptr<const BridgedModule> module, const Json& outline) {
  BridgedChain chain{.module = std::move(module),
                     .first_users = std::vector(outline.at("parameters").size(), -1),
                     .has_own_head = outline.at("head").is_null()};
  for (const Json& term : outline.at("terms")) chain.terms.push_back(term.at("name"));
  for (const Json& unit : outline.at("units")) {
    for (const int parameter : unit.at("parameters")) {
      if (chain.first_users.at(parameter) < 0) chain.first_users[parameter] = chain.units;
    }
    ++chain.units;
  }
  for (const Json& one : outline.at("projections")) {
    chain.projections.emplace_back(one.at("weight"),
                                   Projection{one.at("name"), one.at("inputs"), one.at("outputs"), one.at("conv1d"),
                                              one.at("experts"), one.at("inputs_first")});
  }
  return std::make_shared<BridgedChain>(std::move(chain));
}

std::shared_ptr<const Unit> make_bridged_unit(const std::shared_ptr<BridgedChain>& chain, const Model& model, int index,
                                              Unit::Traits traits) {
  traits.skips_absent_gradients = true;
  return std::make_shared<BridgedUnit>(std::move(traits), chain, index, model, tuning_stated_in(model));
}

}  // namespace shardwise
