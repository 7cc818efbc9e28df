// The checker passes right models, and names the parameter of a wrong one.
#include "sharding/gradient_check.h"

#include "models/families/bert.h"
#include "runtime/check/model_check.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Does `damage` after another unit's backward pass.
class Damaged final : public Unit {
 public:
  Damaged(std::shared_ptr<const Unit> unit, std::function<void(Pass&)> damage)
      : Unit(unit->traits()), unit_(std::move(unit)), damage_(std::move(damage)) {}

  void lay_out(Storage& storage) const override { unit_->lay_out(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }
  void forward(Pass& pass) const override { unit_->forward(pass); }
  void backward(Pass& pass) const override {
    unit_->backward(pass);
    damage_(pass);
  }

 private:
  std::shared_ptr<const Unit> unit_;
  std::function<void(Pass&)> damage_;
};

std::vector<std::string> faults_after(const std::function<void(Pass&)>& damage) {
  Model model = make_gpt2(tiny_gpt2(0.1F, 1));
  model.units[1] = std::make_unique<Damaged>(model.units[1], damage);
  return check_gradients(model, TokenRows(2, 9, 1));
}

void scale(const Tensor& tensor, float factor) {
  for (float& value : std::span(tensor.row<float>(), tensor.elements())) value *= factor;
}

struct Questions final : Samples {
  int64_t count() const override { return 2; }
  SampleShape shape(int64_t index) const override { return {4 + 3 * index, 2}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    for (int32_t token = 0; token < shape(index).tokens; ++token) {
      *inputs["input_ids"].row<int32_t>(token) = token % 5;
      *inputs["token_type_ids"].row<int32_t>(token) = token / 2 % 2;
      std::ranges::copy(std::array{1, 3}, inputs["answer"].row<int32_t>(token));
    }
  }
};

}  // namespace

TEST_CASE("the checker of gradients passes every family with dropout") {
  DecoderConfig llama = tiny_llama(0.1F, 1);
  CHECK(check_gradients(make_llama(llama), TokenRows(2, 9, 1)).empty());
  llama.head_norms = llama.qkv_bias = false;
  llama.tied_head = llama.projection_bias = llama.mlp_bias = true;
  CHECK(check_gradients(make_llama(llama), TokenRows(2, 9, 1)).empty());
  CHECK(faults_after([](Pass& /*pass*/) {}).empty());
  const BertConfig bert{.vocabulary = 5,
                        .context = 7,
                        .width = 6,
                        .inner_width = 5,
                        .blocks = 1,
                        .heads = 2,
                        .attention_dropout = 0.1F,
                        .hidden_dropout = 0.1F,
                        .initial_deviation = 0.3F};
  CHECK(check_gradients(make_bert(bert), Questions()).empty());
}

TEST_CASE("the checker of gradients names a wrong one") {
  const auto check_one = [](const std::vector<std::string>& faults, std::initializer_list<std::string> parts) {
    REQUIRE(faults.size() == 1);
    check_mentions(faults.front(), parts);
  };
  check_one(faults_after([](Pass& pass) { scale(pass.gradients[2], 1.05F); }), {"c_attn.weight", "finite differences"});
  check_one(faults_after([](Pass& pass) { scale(pass.gradients[8].row_range(0, 10), 0); }), {"c_fc.weight"});
  check_one(faults_after([](Pass& pass) { scale(pass.gradients[5], pass.storage.level == Recompute::norms ? 2 : 1); }),
            {"c_proj.bias", "level 2"});
  const std::vector<std::string> before = faults_after([](Pass& pass) { scale(pass.input_gradient, 0.5F); });
  REQUIRE_FALSE(before.empty());
  check_mentions(before.back(), {"wpe.weight"});
}

TEST_CASE("a model that cannot be trained is refused by name") {
  const auto refusal = [](const std::function<void(Model&)>& change) {
    Model model = make_gpt2(tiny_gpt2(0, 1));
    change(model);
    return refusal_of([&] { check_model(model); });
  };
  check_mentions(refusal([](Model& model) { model.add_parameter({.name = "spare", .shape = {1}}); }),
                 {"no unit", "spare"});
  check_mentions(refusal([](Model& model) { model.parameters[1].name = model.parameters[0].name; }),
                 {"wte", "of its own"});
  check_mentions(refusal([](Model& model) { model.parameters[0].parts = {{"half", 20}}; }), {"53 rows", "have 20"});
  check_mentions(refusal([](Model& model) { model.inputs.push_back({"targets"}); }), {"two inputs", "targets"});
  check_mentions(refusal([](Model& model) { model.units[1] = nullptr; }), {"unit 1", "null"});
  check_mentions(refusal([](Model& model) { model.parameters.pop_back(); }), {"head", "names parameter"});
  check_mentions(refusal([](Model& model) { model.units.push_back(model.units[1]); }), {"head", "output_width"});
}

}  // namespace shardwise
