// A stated value is used or refused, under any spelling and in any source.
#include <fmt/format.h>

#include <random>

#include "launch/layers.h"

namespace shardwise {
namespace {

struct Dialects {
  std::function<Json(const Settings&)> read;
  std::vector<Json> values;
  // For each spelling, the assignment that gives the setting a value.
  std::vector<std::function<std::pair<std::string, Json>(const Json&)>> spellings;
};

auto under(const char* key) {
  return [key](const Json& value) { return std::pair<std::string, Json>(key, value); };
}

template <class Value>
Json value_of(const Setting<Value>& setting) {
  return setting.has_value() ? Json(*setting) : Json();
}

// Written out by hand from the three tools' manuals, and not taken from the translation's own table.
std::vector<Dialects> settings_with_several_names() {
  using S = const Settings&;
  const auto sampling = [](const Json& shuffles) {
    return std::pair<std::string, Json>("train_sampling_strategy", shuffles == true ? "random" : "sequential");
  };
  const auto torch_type = [](const Json& type) {
    return std::pair<std::string, Json>("dtype", type == "fp32" ? "float32" : "bfloat16");
  };
  return {
      {[](S s) { return value_of(s.optimizer.lr); },
       {1e-4, 3e-5, 0.5},
       {under("optimizer.params.lr"), under("learning_rate"), under("scheduler.params.warmup_max_lr")}},
      {[](S s) { return value_of(s.optimizer.weight_decay); },
       {0.0, 0.1},
       {under("optimizer.params.weight_decay"), under("weight_decay")}},
      {[](S s) { return value_of(s.optimizer.eps); },
       {1e-6, 1e-7},
       {under("optimizer.params.eps"), under("adam_epsilon")}},
      {[](S s) { return Json(s.optimizer.betas->back()); },
       {0.95, 0.99},
       {under("adam_beta2"),
        [](const Json& beta) { return std::pair<std::string, Json>("optimizer.params.betas", {0.9, beta}); }}},
      {[](S s) { return value_of(s.optimizer.gradient_clipping); },
       {0.3, 2.0},
       {under("gradient_clipping"), under("max_grad_norm")}},
      {[](S s) { return value_of(s.batch.micro); },
       {1, 2, 3},
       {under("train_micro_batch_size_per_gpu"), under("per_device_train_batch_size")}},
      {[](S s) { return value_of(s.model.from); }, {"a", "b"}, {under("model.from"), under("model_name_or_path")}},
      {[](S s) { return value_of(s.data.train); }, {"a.jsonl", "b.csv"}, {under("data.train"), under("dataset_name")}},
      {[](S s) { return value_of(s.data.seed); }, {1, 2}, {under("data.seed"), under("data_seed")}},
      {[](S s) { return value_of(s.data.shuffle); }, {true, false}, {under("data.shuffle"), sampling}},
      {[](S s) { return value_of(s.data.chat_template); },
       {"chatml", "own.jinja"},
       {under("data.chat_template"), under("chat_template_path")}},
      {[](S s) { return value_of(s.saving.dtype); }, {"fp32", "bf16"}, {under("save_dtype"), torch_type}},
      {[](S s) { return value_of(s.tuning.r); }, {2, 4, 64}, {under("lora.r"), under("lora_r")}},
      {[](S s) { return value_of(s.tuning.alpha); }, {3.0, 5.0}, {under("lora.lora_alpha"), under("lora_alpha")}},
      {[](S s) { return value_of(s.precision.bf16); }, {true, false}, {under("bf16.enabled")}},
      {[](S s) { return value_of(s.strategy.stage); }, {1, 2, 3}, {under("zero_optimization.stage")}},
  };
}

Source assignment_of(const std::pair<std::string, Json>& statement) {
  return parse_assignment(fmt::format("{}={}", statement.first, json_text(statement.second)));
}

Settings settings_of(const Words& files, const Words& assignments = {}) {
  std::vector<Source> sources;
  for (const std::string& text : files)
    sources.push_back({fmt::format("{}.json", sources.size()), parse_own_json(text)});
  for (const std::string& assignment : assignments) sources.push_back(parse_assignment(assignment));
  return Settings(sources);
}

// The sources of one run: the DeepSpeed file, three others, and then the assignments.
struct DrawnSources {
  // States one setting in some of the sources, and returns the last value, or null.
  Json state(const Dialects& setting) {
    const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
    Json value;
    Json in_deepspeed_file;
    for (size_t place = 0; place < files.size() + 2; ++place) {
      if (random() % (place == 0 ? 12 : 4) != 0) continue;
      value = pick(setting.values);
      const auto statement = pick(setting.spellings)(value);
      if (place >= files.size()) {
        assignments.push_back(assignment_of(statement));
        continue;
      }
      files[place].values.merge_patch(assignment_of(statement).values);
      if (place == 0) in_deepspeed_file = value;
      has_contradiction |= !in_deepspeed_file.is_null() && value != in_deepspeed_file;
      const Json second_value = pick(setting.values);
      if (const auto second = pick(setting.spellings)(second_value);
          random() % 10 == 0 && second.first != statement.first) {
        files[place].values.merge_patch(assignment_of(second).values);
        has_contradiction |= second_value != value;
      }
    }
    return value;
  }

  std::mt19937 random;
  std::vector<Source> files = std::vector<Source>(4, {"", Json::object()});
  std::vector<Source> assignments{};
  bool has_contradiction = false;
};

}  // namespace

TEST_CASE("the last value that is stated reaches Settings, unless one source or the DeepSpeed file contradicts it") {
  const std::vector<Dialects> all = settings_with_several_names();
  int refused = 0;
  constexpr int draws = 400;
  for (int seed = 0; seed < draws; ++seed) {
    DrawnSources drawn{std::mt19937(seed)};
    std::vector<Json> expected(all.size());
    std::ranges::transform(all, expected.begin(), std::bind_front(&DrawnSources::state, &drawn));
    std::vector<Source> sources = drawn.files;
    sources[0] = {"0.json", {{"deepspeed", sources[0].values}, {"use_peft", true}}};
    for (size_t place = 1; place < sources.size(); ++place) sources[place].origin = fmt::format("{}.json", place);
    sources.insert(sources.end(), drawn.assignments.begin(), drawn.assignments.end());
    CAPTURE(seed);
    if (drawn.has_contradiction) {
      check_mentions(refusal_of([&] { const Settings settings(sources); }), {"agree"});
      ++refused;
      continue;
    }
    const Settings settings(sources);
    for (size_t index = 0; index < all.size(); ++index) {
      CAPTURE(index);
      if (!expected[index].is_null()) CHECK(all[index].read(settings) == expected[index]);
    }
  }
  CHECK((refused > draws / 5 && refused < draws * 4 / 5));
}

TEST_CASE("no optimizer argument changes the learning rate or its schedule") {
  for (const char* model : {"model_name_or_path=m", "model.from=m"}) {
    const Settings plain = settings_of({}, {model});
    for (const char* argument : {"weight_decay=0.01", "adam_beta2=0.95", "adam_epsilon=1e-6", "optimizer.type=AdamW",
                                 "optimizer.params.weight_decay=0.1", "max_grad_norm=2"}) {
      const Settings settings = settings_of({}, {model, argument});
      CHECK(*settings.optimizer.lr == 5e-5);
      CHECK(settings.trainer_schedule.type.find() == plain.trainer_schedule.type.find());
    }
  }
  CHECK(
      !settings_of({R"({"optimizer": {"params": {"lr": 1}}})"}, {"learning_rate=2"}).trainer_schedule.type.has_value());
  CHECK(*settings_of({R"({"learning_rate": 1})"}, {"optimizer.params.lr=2"}).trainer_schedule.type == "linear");
}

TEST_CASE("a Trainer recipe has the Trainer's defaults, even if its model is then overridden") {
  const auto defaults = [](const Words& assignments) {
    const Settings s = settings_of({}, assignments);
    return Json{*s.num_train_epochs, *s.saving.total_limit, *s.data.join_text, value_of(s.trainer_schedule.type)};
  };
  CHECK(defaults({"model_name_or_path=m"}) == Json{3, 0, false, "linear"});
  CHECK(defaults({"model_name_or_path=m", "model.from=other"}) == Json{3, 0, false, "linear"});
  CHECK(defaults({"model.from=m"}) == Json{1, 2, true, nullptr});
}

TEST_CASE("null has the Trainer's meaning") {
  const Settings settings =
      settings_of({R"({"data": {"chat_template": "chatml", "columns": {"text": "body"}}})",
                   R"({"save_total_limit": null, "max_grad_norm": null, "chat_template_path": null,
                                             "dataset_text_field": "text", "eos_token": "<EOS_TOKEN>"})"});
  CHECK(*settings.saving.total_limit == 0);
  CHECK(*settings.optimizer.gradient_clipping == 0);
  CHECK(*settings.data.chat_template == "chatml");
  CHECK(settings.data.columns().at("text") == "body");
  CHECK(!settings.data.eos_token.has_value());
}

// The fixture has the to_json_string() of each, from transformers 5.27 and TRL 1.21.
TEST_CASE("what TrainingArguments and SFTConfig write goes in as it is, also beside a DeepSpeed scheduler") {
  const Json saved = read_json_object(fixtures() / "saved_arguments.json");
  for (const auto& [name, arguments] : saved.items()) {
    CAPTURE(name);
    const Json alone = resolved({json_text(arguments)});
    CHECK(alone["optimizer"]["params"]["lr"] == arguments["learning_rate"]);
    CHECK(Json{alone["num_train_epochs"], alone["lr_scheduler_type"], alone["save_total_limit"]} ==
          Json{3, "linear", 0});
    const Json beside = resolved({json_text(arguments), R"({"deepspeed": {"scheduler": {"type": "WarmupLR",
      "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}})"});
    CHECK(beside["scheduler"]["params"]["warmup_max_lr"] == arguments["learning_rate"]);
  }
}

TEST_CASE("a later key takes back an earlier one that would outrank it") {
  CHECK(*settings_of({R"({"max_steps": 9})"}, {"num_train_epochs=2"}).num_train_epochs == 2);
  CHECK(*settings_of({R"({"save_strategy": "epoch"})"}, {"save_steps=2"}).saving.steps == 2);
  CHECK(*settings_of({R"({"eval_strategy": "epoch"})"}, {"eval_steps=2"}).evaluation.steps == 2);
  CHECK(!settings_of({R"({"data": {"eval_fraction": 0.1}})"}, {"data.eval=a"}).data.eval_fraction.has_value());
  CHECK(!settings_of({R"({"max_length": 9})"}, {"data.sequence_length=4"}).data.max_length.has_value());
  CHECK(!settings_of({R"({"scheduler": {"type": "WarmupLR"}})"}, {"lr_scheduler_type=cosine"})
             .deepspeed_schedule.type.has_value());
  CHECK(*settings_of({R"({"use_peft": false})"}, {"lora.r=2"}).tuning.lora);
  CHECK(!*settings_of({R"({"lora": {"r": 2}})"}, {"use_peft=false"}).tuning.lora);
  CHECK(*settings_of({R"({"gradient_checkpointing": true})"}, {"gradient_checkpointing=false"})
             .strategy.recompute_level == 1);
  CHECK(*settings_of({R"({"optim": "adafactor", "sede": 1})"}, {"optim=null", "sede=null"}).seed == 42);
}

TEST_CASE("a value that would change the results, and that nothing would use, is refused") {
  for (const auto& [keys, part] : std::map<std::string, std::string>{
           {R"({"lr_scheduler_type": "constant", "warmup_ratio": 0.1})", "constant_with_warmup"},
           {R"({"lr_scheduler_type": "linear", "lr_scheduler_kwargs": {"min_lr": 0.1}})", "lr_scheduler_kwargs.min_lr"},
           {R"({"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_min_lr": 0.1}}})", "warmup_min_lr"},
           {R"({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": false}}})", "adam_w_mode"},
           {R"({"lr_scheduler_type": "cosine", "deepspeed": {"scheduler": {"type": "WarmupLR"}}})", "scheduler.type"},
           {R"({"use_peft": false, "lora": {"r": 2}})", "use_peft"},
           {R"({"lora_rank": 8})", "Did you mean lora_r?"}})
    check_mentions(refusal(keys), {part});
}

TEST_CASE("overriding part of a model's section keeps the rest") {
  const auto rope = [](const Words& assignments) {
    const Words from{"model=null", "model.from=" + (fixtures() / "llama/model").string()};
    Words all = from;
    all.insert(all.end(), assignments.begin(), assignments.end());
    return spec_of({}, all)->model.description.config.at("rope_parameters");
  };
  Json stored = rope({});
  CHECK(rope({R"(model.rope_parameters={"rope_type": "linear", "factor": 2})"}) ==
        Json{{"rope_type", "linear"}, {"factor", 2}, {"rope_theta", 500000}});
  stored["factor"] = 16;
  CHECK(rope({"model.rope_parameters.factor=16"}) == stored);
  CHECK(rope({"model.rope_scaling.factor=16"}) == stored);
  stored["rope_theta"] = 7;
  stored["low_freq_factor"] = 2;
  CHECK(rope({"model.rope_parameters.factor=16", "model.rope_parameters.low_freq_factor=2", "model.rope_theta=7"}) ==
        stored);
}

}  // namespace shardwise
