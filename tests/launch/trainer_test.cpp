// Configs that are written for the Hugging Face Trainer.
#include "launch/layers.h"

namespace shardwise {
namespace {

constexpr const char* usual_deepspeed_file = R"({
  "fp16": {"enabled": "auto", "loss_scale": 0}, "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                                                    "warmup_num_steps": "auto", "total_num_steps": "auto"}},
  "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"})";

}  // namespace

// tests/fixtures/make_schedule_fixtures.py made the expected rates.
TEST_CASE("the Trainer's schedules equal transformers' at every step") {
  const Json cases = read_json_object(fixtures() / "schedules.json").at("cases");
  REQUIRE(cases.size() > 20);
  for (const Json& one : cases) {
    INFO(one["config"]);
    Json config = one["config"];
    if (config["lr_scheduler_type"] == "constant") config.erase("warmup_steps");  // which transformers passes over
    const LearningRateSchedule schedule = spec_of({json_text(config)})->training.settings.schedule;
    std::vector<double> rates;
    while (rates.size() < one["rates"].size()) rates.push_back(schedule.rate(std::ssize(rates) + 1));
    CHECK(largest_difference(rates, one["rates"].get<std::vector<double>>()) < 1e-17);
  }
}

TEST_CASE("the Trainer's names mean what shardwise's own keys do") {
  const auto theirs = spec_of({R"({"per_device_train_batch_size": 3, "learning_rate": "2e-5", "weight_decay": 0.1,
    "adam_beta2": 0.95, "adam_epsilon": 1e-6, "max_grad_norm": 0.3, "bf16": true, "fp16": false, "max_steps": -1,
    "gradient_checkpointing": true, "warmup_ratio": 0.1, "warmup_steps": 0, "max_length": 64, "optim": "adamw_torch",
    "use_peft": true, "lora_r": 4, "lora_target_modules": ["c_fc"], "load_in_4bit": true, "run_name": "a"})"});
  CHECK(resolve_config(*theirs).values == resolved({R"({"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0.3,
    "optimizer": {"params": {"lr": 2e-5, "weight_decay": 0.1, "betas": [0.9, 0.95], "eps": 1e-6}},
    "bf16": {"enabled": true}, "recompute": {"level": 4}, "lr_scheduler_type": "linear", "warmup_steps": 0.1,
    "data": {"sequence_length": 64}, "quantization": "nf4",
    "lora": {"r": 4, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": ["c_fc"]}})"}));
  CHECK(resolve_config(*theirs).keys_without_effect() == Words{"run_name"});
  check_mentions(refusal(R"({"lora_r": 4})"), {"lora_r", "use_peft"});
  CHECK(resolve_config(*spec_of({R"({"lora_r": 4, "use_peft": false})"})).keys_without_effect() == Words{"lora_r"});
}

TEST_CASE("a number given as text must be that number alone") {
  check_mentions(refusal(R"({"learning_rate": "2e-5 or so"})"), {"learning_rate is"});
  check_mentions(refusal(R"({"learning_rate": "2e-5\u00001"})"), {"learning_rate is"});
  check_mentions(refusal(json_text(Json{{"learning_rate", std::string(1000, '[') + std::string(1000, ']')}})),
                 {"nested more than 64 deep"});
}

TEST_CASE("two names for one setting must agree within a file") {
  CHECK(resolved({R"({"learning_rate": 1, "optimizer": {"params": {"lr": 1}}})"})["optimizer"]["params"]["lr"] == 1);
  check_mentions(refusal(R"({"learning_rate": 1, "optimizer": {"params": {"lr": 2}}})"),
                 {"(from learning_rate) is 1", "layer1.json: optimizer.params.lr is 2"});
  check_mentions(refusal(R"({"adam_beta2": 0.5, "optimizer": {"params": {"betas": [0.9, 0.6]}}})"),
                 {"adam_beta2", "betas"});
  check_mentions(refusal(R"({"gradient_checkpointing": true, "recompute": {"level": 2}})"),
                 {"gradient_checkpointing", "recompute.level"});
  check_mentions(refusal(R"({"warmup_steps": 3, "warmup_ratio": 0.1})"), {"warmup_steps", "warmup_ratio"});
  check_mentions(refusal(R"({"max_length": 64, "data": {"sequence_length": 32}})"),
                 {"max_length", "data.sequence_length"});
  check_mentions(refusal(R"({"lr_scheduler_type": "cosine", "scheduler": {"type": "WarmupLR"}})"),
                 {"lr_scheduler_type", "scheduler.type"});
}

TEST_CASE("the Trainer's arguments fill in a DeepSpeed file, and may not contradict it") {
  const Scratch scratch;
  const std::string names_file = json_text(Json{{"deepspeed", scratch.write("ds.json", usual_deepspeed_file)}});
  const std::string arguments = R"({"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5, "max_steps": 40,
    "learning_rate": 3e-4, "adam_beta1": 0.8, "warmup_ratio": 0.1, "max_grad_norm": 2})";
  const Json config = resolved({arguments, names_file});
  CHECK(config["train_batch_size"] == 30);
  CHECK(config["zero_optimization"]["stage"] == 3);
  CHECK(config["gradient_clipping"] == 2);
  CHECK(config["bf16"]["enabled"] == false);
  CHECK(config["optimizer"]["params"]["betas"] == Json{0.8, 0.999});
  CHECK(config["scheduler"]["params"] ==
        parse_own_json(R"({"warmup_min_lr": 0, "warmup_max_lr": 3e-4, "warmup_num_steps": 4,
    "total_num_steps": 40, "warmup_type": "log"})"));
  CHECK(resolved({json_text(config)}) == config);
  CHECK(resolved({names_file, R"({"bf16": true})"}, {"zero_optimization.stage=1"})["zero_optimization"]["stage"] == 1);
  check_mentions(refusal(R"({"bf16": true, "deepspeed": {"bf16": {"enabled": false}}})"),
                 {"bf16.enabled is true", "in deepspeed it is false"});
  check_mentions(refusal(R"({"deepspeed": "absent.json"})"), {"deepspeed", "no such file"});
}

TEST_CASE("what the Trainer has and shardwise lacks is refused by name") {
  for (const char* keys :
       {R"({"optim": "adafactor"})", R"({"packing_strategy": "wrapped"})", R"({"neftune_noise_alpha": 5})",
        R"({"label_smoothing_factor": 0.1})", R"({"lr_scheduler_type": "reduce_lr_on_plateau"})",
        R"({"lr_scheduler_type": "cosine_with_min_lr"})", R"({"eval_strategy": "epoch"})",
        R"({"load_best_model_at_end": true})", R"({"eval_delay": 5})"})
    check_mentions(refusal(keys), {parse_own_json(keys).begin().key() + " is "});
}

}  // namespace shardwise
