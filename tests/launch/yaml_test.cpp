// YAML configs, keys as flags, and the recipes of other trainers.
#include "launch/commands/key_flags.h"
#include "launch/layers.h"

namespace shardwise {
namespace {

Json values_of_yaml(const std::string& text) { return parse_config_file(Scratch().write("run.yaml", text)).values; }

Settings settings_of_yaml(const std::string& text) { return {{Scratch().write("run.yaml", text)}, {}}; }

}  // namespace

TEST_CASE("a YAML config means what the same JSON does") {
  const std::string text = R"(---
base: &base {a: 1, b: [x, "2", 3]}
learning_rate: 1e-4  # PyYAML would leave this as text
numbers: [1_000, +2, .5, 3., -1.0E+2, 010, 1.2.3, '1']
bf16: Yes
eval_strategy: no
output_dir: 2024.10
run_name: off
max_grad_norm: ~
chat_template: |
  {{ x }}: # kept
merged:
  <<: *base
  a: 2
)";
  const Json expected = parse_own_json(R"({"base": {"a": 1, "b": ["x", "2", 3]}, "learning_rate": 1e-4,
    "numbers": [1000, 2, 0.5, 3.0, -100.0, "010", "1.2.3", "1"], "bf16": true, "eval_strategy": "no", "run_name": "off",
    "output_dir": "2024.10", "max_grad_norm": null, "chat_template": "{{ x }}: # kept\n",
    "merged": {"a": 2, "b": ["x", "2", 3]}})");
  for (const char* line_end : {"\n", "\r\n", "\r"}) {
    std::string saved = "\xef\xbb\xbf";
    for (const char letter : text) saved += letter == '\n' ? line_end : std::string(1, letter);
    CHECK(values_of_yaml(saved) == expected);
  }
}

TEST_CASE("a fault in a YAML config is refused with its line") {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x]\n";
  for (int level = 1; level < 12; ++level)
    bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}]\n", level, level - 1);
  for (const auto& [text, part] : std::vector<std::pair<std::string, std::string>>{
           {"seed: 1\nlearning_rat: 1", "line 2: learning_rat is not a known key. Did you mean learning_rate?"},
           {"seed: 1\n\nzero_optimization:\n  stage: 7", "line 4: zero_optimization.stage is 7"},
           {"seed: 1\nseed: 2", R"(line 2: the key "seed" is given twice)"},
           {"seed: 1\n bf16: true", "line 2: is not valid YAML"},
           {"merge_adapter: true", "export --merge"},
           {"seed: 010", R"(seed is "010")"},
           {"seed: 1\n---\nseed: 2", "second document"},
           {"seed: !!python/object:os.system 1", "the tag"},
           {"output_dir: ${OUT}", "placeholder"},
           {"a: &a [*a]", "an alias stands within"},
           {"# nothing", "holds nothing"},
           {"seed: " + std::string(100, '[') + std::string(100, ']'), "more than 64 levels"},
           {bomb, "over 64 MiB"}})
    check_mentions(refusal_of([&, &yaml = text] { settings_of_yaml(yaml); }), {"run.yaml", part});
}

TEST_CASE("another trainer's recipe gets one message with our key for each of its own") {
  const std::string factory =
      refusal_of([] { settings_of_yaml("stage: sft\ncutoff_len: 9\nlora_rank: 8\nuse_unsloth: true\nseed: 1"); });
  check_mentions(factory, {"LLaMA-Factory", "task", "max_length", "lora_r.", "nothing like it"});
  CHECK(factory.find("seed") == std::string::npos);
  check_mentions(refusal_of([] { settings_of_yaml("base_model: a/b\nsequence_len: 9\noptimizer: adamw_8bit"); }),
                 {"axolotl", "model_name_or_path", "max_length", " optim\n"});
}

TEST_CASE("a recipe's list of data sets becomes data.train") {
  const Settings mixture = settings_of_yaml(R"(dataset_mixture:
  datasets: [{id: a/b, config: c, split: d, columns: [messages], weight: 0.5}]
  test_split_size: 10
  seed: 3)");
  CHECK(*mixture.data.train ==
        parse_own_json(R"([{"path": "a/b", "config": "c", "split": "d", "fields": ["messages"], "fraction": 0.5}])"));
  CHECK(*mixture.data.eval_samples == 10);
  CHECK(*mixture.data.fraction_seed == 3);
  const Settings mixer = settings_of_yaml("dataset_mixer: {a/b: 0.25}\ndataset_splits: [train_x, test_x]");
  CHECK(*mixer.data.train == parse_own_json(R"([{"path": "a/b", "split": "train_x[:25%]"}])"));
  CHECK(*mixer.data.eval == parse_own_json(R"([{"path": "a/b", "split": "test_x"}])"));
  check_mentions(refusal_of([] { settings_of_yaml("datasets: [{path: a/b, fraction: 1}]"); }),
                 {"line 1", "fraction", "data.train"});
}

TEST_CASE("a recipe with a beta is for DPO, unless its names say otherwise") {
  CHECK(*settings_of_yaml("model_name_or_path: a/b\nbeta: 0.2").task.name == "dpo");
  check_mentions(refusal_of([] { settings_of_yaml("model_name_or_path: a/b\nbeta: 0.2\noutput_dir: zephyr-ORPO"); }),
                 {"orpo"});
}

TEST_CASE("any key is a flag") {
  CHECK(with_keys_as_assignments({"--config", "a.yaml", "--learning-rate", "1e-4", "--bf16", "b.json", "--use_peft",
                                  "False", "--lora_target_modules", "q", "v", "c.json", "--model.n_layer=2",
                                  "--hardware", "t4", "--max_steps", "-1", "lora", "--packing"},
                                 {"--hardware"}) ==
        Words{"a.yaml", "--set=learning_rate=1e-4", "--set=bf16=true", "b.json", "--set=use_peft=false",
              R"(--set=lora_target_modules=["q","v"])", "c.json", "--set=model.n_layer=2", "--hardware", "t4",
              "--set=max_steps=-1", "lora", "--set=packing=true"});
  check_mentions(refusal_of([] { with_keys_as_assignments({"--seed", "--bf16"}, {}); }), {"--seed needs a value"});
}

}  // namespace shardwise
