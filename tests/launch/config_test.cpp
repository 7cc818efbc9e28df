// How configs are layered, what their defaults are, and what is refused.
#include <fmt/ranges.h>

#include <set>

#include "launch/config/keys.h"
#include "launch/config/schema.h"
#include "launch/layers.h"
#include "launch/spec/warnings.h"
#include "sharding/engine.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

TEST_CASE("later layers override earlier ones key by key") {
  const Json config =
      resolved({R"({"optimizer": {"params": {"lr": 1, "eps": 2, "weight_decay": 3}}, "seed": 5, "_note": [1]})",
                R"({"optimizer": {"params": {"lr": "auto", "eps": 4, "weight_decay": 6}}, "seed": null} // why)"},
               {"optimizer.params.weight_decay=7e0", "output_dir=a=b c", R"(zero_optimization={"stage": 2})"});
  CHECK(config["optimizer"]["params"]["lr"] == 1);
  CHECK(config["optimizer"]["params"]["eps"] == 4);
  CHECK(config["optimizer"]["params"]["weight_decay"] == 7);
  CHECK(config["seed"] == 42);
  CHECK(config["output_dir"] == "a=b c");
  CHECK(config["zero_optimization"]["stage"] == 2);
}

TEST_CASE("a config may be written as DeepSpeed reads it") {
  const Json strict = resolved(
      {R"({"seed": 5, "output_dir": "a \"b#", "optimizer": {"type": "Adam", "params": {"betas": [0.5, 0.25]}}})"});
  CHECK(resolved({R"(# a comment, with "quotes"
    { seed: 5 // another
      'output_dir': 'a "b#', /* and } */
      "optimizer": {type: Adam
                    params: {betas: [0.5
                                     0.25,],},},
    })"}) == strict);
  check_mentions(refusal("{steps_per_print: ${a},\n zero_optimization: {stage: ${b}}}"),
                 {"steps_per_print is \"${a}\"", "zero_optimization.stage is"});
  for (const char* broken : {R"({"steps_per_print": x "seed": 1})", R"({"seed": 1 "max_steps": 2})", "{seed: 1,,}",
                             "{seed: 1},", "{seed: 1_000}", "{seed: 1} /*"}) {
    check_mentions(refusal(broken), {"layer1.json"});
  }
  check_mentions(refusal("{\n# one\n\nseed 1}"), {"line 4"});
  CHECK(resolved({std::string("\xff\xfe{\0s\0e\0e\0d\0:\0\x37\0}\0", 18)})["seed"] == 7);
}

TEST_CASE("a string without quotes runs to the end of its line") {
  const auto folder = [](const std::string& text) {
    return resolved({"{\n  output_dir: " + text + "\n  seed: 1\n}"})["output_dir"];
  };
  // The hjson package, with which DeepSpeed reads a config, gives each of these as it stands.
  for (const char* text : {"/scratch//me/run", "d/**/*.txt", "run#1", "a,b", "runs/{a,b}/c[0-9]", "s3://b/c",
                           "2024-05-01", "1e-4_run", "true story"})
    CHECK(folder(text) == text);
  for (const char* text : {"a//b # why", "a//b // why", "a//b,", "a//b, max_steps: 3"}) CHECK(folder(text) == "a//b");
}

TEST_CASE("a path may start with a tilde or be a number") {
  ::setenv("HOME", "/home/a", 1);  // NOLINT(concurrency-mt-unsafe): one thread
  CHECK(resolved({R"({"output_dir": "~/run"})"})["output_dir"] == "/home/a/run");
  CHECK(resolved({R"({"data": {"train": ["a~b", "~/c"]}})"})["data"]["train"] == Json{"a~b", "/home/a/c"});
  CHECK(resolved({}, {"output_dir=2024"})["output_dir"] == "2024");
}

TEST_CASE("only a close spelling is suggested") {
  for (const char* far : {R"({"lora_config": 1})", R"({"gamma": 1})", R"({"data": {"columnz_of_mine": 1}})",
                          R"({"model": {"colour": 1}})"}) {
    const std::string message = refusal(far);
    check_mentions(message, {"is not a"});
    CHECK(message.find("Did you mean") == std::string::npos);
  }
}

TEST_CASE("what is legal but probably a mistake gets a warning") {
  const auto warnings = [](const std::string& layer, const std::string& hardware = "") {
    const auto stated =
        spec_of({layer}, hardware.empty() ? Words{} : Words{"hardware=" + (Path(CONFIGS) / hardware).string()});
    return fmt::format("{}", fmt::join(warnings_about(*stated), "\n"));
  };
  check_mentions(warnings(R"({"max_steps": 999, "scheduler": {"type": "WarmupLR"}})"), {"1,000 steps", "only 999"});
  check_mentions(warnings("{}", "hardware/a100.json"), {"tensor cores", "bf16.enabled"});
  check_mentions(warnings("{}", "hardware/t4.json"), {"fp16.enabled"});
  CHECK(warnings(R"({"max_steps": 1000, "scheduler": {"type": "WarmupLR"}, "optimizer": {"params": {"lr": 1e-3}}})")
            .empty());
  CHECK(warnings(R"({"bf16": {"enabled": true}})", "hardware/a100.json").empty());
}

TEST_CASE("old spellings mean what the new ones do") {
  CHECK(resolved({R"({"zero_optimization": true, "allgather_size": 5e8, "bfloat16": {"enabled": true}})"}) ==
        resolved({R"({"zero_optimization": {"stage": 1}, "bf16": {"enabled": true}})"}));
  CHECK(
      resolved({R"({"zero_optimization": {"stage": 3, "cpu_offload": true, "cpu_offload_param": true,
                      "cpu_offload_use_pin_memory": true, "stage3_gather_fp16_weights_on_model_save": true}})"}) ==
      resolved(
          {R"({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}})"}));
  check_mentions(refusal(R"({"zero_optimization": {"cpu_offload": true, "offload_optimizer": {}}})"),
                 {"cpu_offload", "both"});
  check_mentions(refusal(R"({"zero_optimization": {"cpu_offload": "yes"}})"), {"cpu_offload", "true or false"});
}

TEST_CASE("defaults are DeepSpeed's and the Trainer's") {
  const auto rate = [](const char* layer) { return spec_of({layer})->training.settings.schedule; };
  CHECK(rate("{}").peak == 5e-5);
  CHECK(rate(R"({"optimizer": {"type": "adam"}})").peak == 5e-5);
  CHECK(rate(R"({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}})").peak == 5e-5);
  const LearningRateSchedule decay =
      rate(R"({"max_steps": 70, "optimizer": {"params": {"lr": 0.5}}, "scheduler": {"type": "WarmupDecayLR",
      "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})");
  CHECK(std::tuple(decay.peak, decay.warmup_steps, decay.total_steps) == std::tuple(0.5, 0, 70));
  CHECK(rate(R"({"scheduler": {"type": "WarmupLR"}})").warmup_steps == 1000);
  CHECK(spec_of({}, {"optimizer.params.torch_adam=true"})->settings.optimizer.weight_decay.find() == 0.01);

  const auto plain = spec_of({R"({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}})"});
  CHECK(plain->stated_strategy.precision.type == (plain->platform.hardware.bf16_matmul ? DType::bf16 : DType::fp32));
  CHECK(plain->training.settings.clip_norm == 1);
  CHECK(plain->data.sequence_length == 1024);
  CHECK(plain->output.folder == "runs/base");
  CHECK(spec_of({}, {"bf16.enabled=auto", "fp16.enabled=true"})->stated_strategy.precision.type == DType::fp16);
}

TEST_CASE("the keys of the loss scale reach the scaler") {
  const LossScaling scaling = spec_of({R"({"fp16": {"enabled": true, "initial_scale_power": 3, "loss_scale_window": 5,
      "hysteresis": 7, "consecutive_hysteresis": true, "min_loss_scale": 0.5}})"})
                                  ->training.settings.loss_scaling;
  CHECK(std::tuple(scaling.dynamic, scaling.initial, scaling.window, scaling.hysteresis, scaling.consecutive_hysteresis,
                   scaling.minimum) == std::tuple(true, 8, 5, 7, true, 0.5));
}

TEST_CASE("two batch sizes give the third") {
  const auto sizes = [](const Words& assignments) {
    const auto spec = spec_of({}, assignments);
    return std::array{spec->job->batch_size(), spec->stated_strategy.batch.micro_batch,
                      spec->stated_strategy.batch.accumulation};
  };
  using Sizes = std::array<int64_t, 3>;
  CHECK(sizes({}) == Sizes{16, 8, 1});
  CHECK(sizes({"train_batch_size=24"}) == Sizes{24, 12, 1});
  CHECK(sizes({"train_batch_size=24", "train_micro_batch_size_per_gpu=3"}) == Sizes{24, 3, 4});
  CHECK(sizes({"train_batch_size=24", "gradient_accumulation_steps=3"}) == Sizes{24, 4, 3});
  CHECK(sizes({"train_micro_batch_size_per_gpu=3", "gradient_accumulation_steps=5"}) == Sizes{30, 3, 5});
  CHECK(sizes({"gradient_accumulation_steps=2"}) == Sizes{32, 8, 2});
}

TEST_CASE("recompute levels by block") {
  const auto levels = [](const Words& assignments) {
    return Json(spec_of({}, assignments)->stated_strategy.recompute);
  };
  CHECK(levels({}) == Json{1, 1, 1, 1});
  CHECK(levels({"recompute.level=block", "recompute.no_recompute_layers=[0,3]"}) == Json{0, 4, 4, 0});
  CHECK(levels({R"(recompute.layers=[4,"norms",0,3])"}) == Json{4, 2, 0, 3});
  CHECK(levels({R"(recompute.layers={"2":"products"})", "recompute.level=2"}) == Json{2, 2, 3, 2});
  check_mentions(refusal("{}", {"recompute.no_recompute_layers=[4]"}), {"no_recompute_layers", "no block 4", "0 to 3"});
  check_mentions(refusal("{}", {"recompute.no_recompute_layers=[-1]"}), {"no block -1"});
  check_mentions(refusal("{}", {"recompute.layers=[1,2]"}), {"recompute.layers", "4 blocks"});
  check_mentions(refusal("{}", {R"(recompute.layers={"9":1})"}), {"no block 9"});
  check_mentions(refusal("{}", {R"(recompute.layers={"1x":1})"}), {"1x"});
  check_mentions(refusal("{}", {"recompute.layers=[1,1,1,1]", "recompute.no_recompute_layers=[2]"}),
                 {"block 2 another level"});
  check_mentions(refusal("{}", {"recompute.level=5"}), {"0 to 4"});
}

TEST_CASE("memory limits take units") {
  const auto limit = [](const std::string& text) { return spec_of({}, {"memory_limit=" + text})->limits.device; };
  CHECK(limit("16GiB") == int64_t{16} << 30);
  CHECK(limit("1.5 gb") == 1'500'000'000);
  CHECK(limit("5e8") == 500'000'000);
  for (const char* bad : {"16G", "GiB", "-1", "1,5GB", "1 GB 2"}) {
    check_mentions(refusal("{}", {std::string("host_memory_limit=") + bad}), {"host_memory_limit", "16GiB"});
  }
}

TEST_CASE("a misspelt or repeated or mistyped key is refused with its path") {
  check_mentions(refusal(R"({"max_step": 1})"), {"layer1.json: max_step is not", "Did you mean max_steps?"});
  check_mentions(refusal(R"({"zero_optimisation": {"stage": 1}})"), {"Did you mean zero_optimization?"});
  check_mentions(refusal(R"({"zero_optimization": {"stag": 1}})"),
                 {"zero_optimization.stag ", "zero_optimization.stage?"});
  check_mentions(refusal(R"({"optimizer": {"params": {"weight_decy": "auto"}}})"), {"optimizer.params.weight_decay?"});
  check_mentions(refusal(R"({"lr": 1})"), {"optimizer.params.lr?"});
  check_mentions(refusal(R"({"sede": null})"), {"seed?"});
  check_mentions(refusal(R"({"data.shuffle": true})"), {"cannot be a key"});
  check_mentions(refusal(R"({"fp16": {"enabled": true, "enabled": false}})"), {"fp16.enabled is given twice"});
  check_mentions(refusal(R"({"fp16": 16, "seed": "1", "max_steps": 0.5})"),
                 {"fp16 is 16, but it must be an object", R"(seed is "1")", "max_steps is 0.5"});
  check_mentions(refusal("{}", {"optimizer.params.betas=[0.9,1]"}), {"--set: optimizer.params.betas"});
  check_mentions(refusal("{}", {"seed"}), {"key.path=value"});
  check_mentions(refusal("[]"), {"layer1.json", "object"});
}

TEST_CASE("keys that clash or cannot be honoured are refused") {
  check_mentions(
      refusal(R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3})"),
      {"train_batch_size is 8", "2 ranks x micro-batch 2 x accumulation 3 = 12"});
  check_mentions(refusal(R"({"train_batch_size": 9, "train_micro_batch_size_per_gpu": 3})"),
                 {"1 or 3 ranks", "6 or 12"});
  check_mentions(refusal(R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})"), {"bf16.enabled", "fp16"});
  check_mentions(refusal(R"({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}})"),
                 {"offload_param", "stage 3"});
  check_mentions(refusal(R"({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}})"),
                 {"offload_optimizer.device"});
  check_mentions(refusal(R"({"accumulation_wave": 2})"), {"accumulation_wave is 2", "1 micro-batch"});
  check_mentions(refusal(R"({"data": {"sequence_length": 4096}})"), {"context is 2048"});
  check_mentions(refusal(R"({"scheduler": {"params": {"warmup_num_steps": 1}}})"), {"scheduler.type"});
  check_mentions(
      refusal(R"({"optimizer": {"type": "Lamb"}, "amp": {"enabled": true}, "strategy": "best", "save_steps": -5})"),
      {"optimizer.type", "amp", "strategy", "save_steps"});
}

TEST_CASE("a key that does nothing is listed") {
  const auto spec =
      spec_of({R"({"steps_per_print": 5, "amp": {"enabled": false}, "fp16": {"loss_scale": 8}, "max_steps": 1,
      "num_train_epochs": 2, "zero_optimization": {"reduce_bucket_size": 5e8}, "seed": 1})"});
  CHECK(resolve_config(*spec).keys_without_effect() ==
        Words{"amp", "fp16.loss_scale", "num_train_epochs", "steps_per_print", "zero_optimization.reduce_bucket_size"});
}

TEST_CASE("every key of the strategy changes the plan") {
  std::set<std::string> plans;
  for (const char* change :
       {"seed=1", "zero_optimization.stage=2", "train_micro_batch_size_per_gpu=1", "gradient_accumulation_steps=1",
        "communication_data_type=bf16", "tensor_fusion=false", "reproducible=true", "accumulation_wave=2",
        "accumulation_wave=all", "recompute.level=3", "recompute.no_recompute_layers=[0]", "recompute.layers=[4,4,4,4]",
        "offload_activations=true", "zero_optimization.offload_optimizer.device=cpu",
        "zero_optimization.offload_param.device=cpu", "threads=5"}) {
    const auto stated = spec_of({R"({"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": 4})"}, {change});
    const Forecast plan = forecast(*stated->job);
    CAPTURE(change);
    CHECK(plans
              .insert(
                  json_text(Json{plan.memory[Space::device].peaks, plan.traffic.collectives, plan.traffic.bytes_sent}))
              .second);
  }
}

TEST_CASE("a key that is left out has the default of its row in the table") {
  const Words sections{"fp16.enabled=true", "scheduler.type=WarmupDecayLR", "optimizer.type=Adam", "data.eval=none.bin",
                       "tensorboard.enabled=true"};
  const Json config = resolved({}, sections);
  int compared = 0;
  for (const auto& [name, key] : known_keys()) {
    std::string path = "/" + name;
    std::ranges::replace(path, '.', '/');
    const Json::json_pointer pointer(path);
    const bool is_set = std::ranges::any_of(sections, [&, set = name + "="](auto& s) { return s.starts_with(set); });
    if (default_of(name).is_null() || default_of(name) == "auto" || is_set || !config.contains(pointer)) continue;
    INFO(name);
    CHECK(config[pointer] == default_of(name));
    ++compared;
  }
  CHECK(compared > 40);
}

TEST_CASE("the reference of keys and the schema are those of the parser's table") {
  INFO("Write them anew with `shardwise schema`, with and without --markdown.");
  CHECK((text_of(Path(CONFIGS) / "../docs/keys.md") == key_reference() + "\n"));
  CHECK((read_json_object(Path(CONFIGS) / "schema.json") == config_schema()));
  CHECK(resolved({R"({"$schema": "schema.json"})"}) == resolved({}));
}

}  // namespace shardwise
