// What a run writes is the model that was asked for and reported, and names no more of this machine than its config.
// Where a run is refused, the test follows the advice.
#include "e2e/workshop.h"

namespace shardwise {

TEST_CASE_METHOD(Workshop, "a run that would change no weight is refused, and one that has changed none fails") {
  const Words warm_up{"max_steps=2", R"(scheduler={"type": "WarmupDecayLR"})"};
  check_refused(train(warm_up), {"no weight would change", "--set lr_scheduler_type=constant"});
  trained(warm_up + Words{"lr_scheduler_type=constant"});
  CHECK(load_tensors(scratch / "out/final") != load_tensors(scratch / "base"));

  for (const Words& idle :
       {Words{"fp16.enabled=true", "fp16.initial_scale_power=40"}, Words{"optimizer.params.lr=1e-60"}}) {
    const Exit exit = train(idle + Words{"output_dir=idle", "save_steps=0"});
    CHECK(exit.status == 1);
    check_mentions(exit.output, {"no update has changed a weight"});
    CHECK(!exists(scratch / "idle/final"));
  }
}

TEST_CASE_METHOD(Workshop, "final and a merged model of a 16-bit base score what the run reported") {
  trained({"save_dtype=bf16", "output_dir=half"});
  const Words gentle{"model.from=half/final", "data.eval=held.jsonl", "optimizer.params.lr=2e-5"};
  check_mentions(trained(gentle), {"save_dtype bf16 would halve their size, and add an error of about"});
  CHECK(std::abs(loss_of("out/final") - reported_loss()) < 1e-6);
  // The control: in the source's type it does not.
  check_mentions(trained(gentle + Words{"dtype=bfloat16"}), {"Rounding to bf16 has added an error"});
  CHECK(std::abs(loss_of("out/final") - reported_loss()) > 1e-5);

  trained(gentle + Words{"lora.r=2", "output_dir=lora", "optimizer.params.lr=0.01", "dtype=bfloat16"});
  check_mentions(shardwise({"export", "--merge", "lora/final", "merged"}).output, {"--dtype bf16 would halve"});
  CHECK(std::abs(loss_of("merged") - reported_loss("lora")) < 1e-6);
}

TEST_CASE_METHOD(Workshop, "no row that is evaluated on is trained on") {
  scratch.write("leaky.jsonl", rows(14, 18));
  check_refused(train({"data.eval=leaky.jsonl"}), {"2 of its rows are in data.train too", "\"drop\""});
  check_mentions(trained({"data.eval=leaky.jsonl", "data.eval_overlap=drop", "data.shuffle=false"}), {"2 left out"});
  scratch.write("clean.jsonl", rows(0, 14));
  trained({"data.train=clean.jsonl", "data.eval=leaky.jsonl", "data.shuffle=false", "output_dir=clean"});
  CHECK(load_tensors(scratch / "out/final") == load_tensors(scratch / "clean/final"));

  const Words in_glob{"data.train=[rh]*.jsonl", "data.eval=held.jsonl", "output_dir=glob"};
  check_refused(train(in_glob), {"held.jsonl is in data.train too", "\"keep\""});
  trained(in_glob + Words{"data.eval_overlap=keep"});

  // One sample is held out of each half. The first half's has 7 copies.
  std::string repeated;
  for (int copy = 0; copy < 8; ++copy) repeated += rows(0, 1);
  scratch.write("repeats.jsonl", repeated + rows(10, 18));
  check_mentions(trained({"data.train=repeats.jsonl", "data.eval_fraction=0.125", "output_dir=split"}),
                 {"1 left out for having a copy in the training set"});
  scratch.write("blank.jsonl", R"({"input_ids": [1, 2], "labels": [-100, -100]} {"input_ids": [3, 4]})");
  check_refused(train({"data.eval=blank.jsonl", "data.max_eval_samples=1"}), {"data.max_eval_samples", "target"});
}

TEST_CASE_METHOD(Workshop,
                 "rows beside a stream keep their length, and those beyond the context are cut only on request") {
  scratch.write("long.jsonl", fmt::format(R"({{"prompt": "a", "completion": "{}"}})", std::string(1100, 'b')));
  scratch.write("held.txt", std::string(2000, 'c'));
  const Words fresh{"model=null",
                    R"(model={"vocab_size": 257, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 1200})",
                    "data.train=long.jsonl", "data.eval=held.txt"};
  check_mentions(trained(fresh), {"1102 tokens", "0 cut", "2 samples of 1024 tokens"});
  check_refused(train({"data.train=long.jsonl", "output_dir=cut"}), {"data.sequence_length to 32"});
  check_mentions(trained({"data.train=long.jsonl", "output_dir=cut", "data.sequence_length=32"}), {"1 cut"});
}

TEST_CASE_METHOD(Workshop, "a folder with weights that the model would drop is refused") {
  SavedTensors tensors = load_tensors(scratch / "base");
  tensors["score.weight"] = {{1, 4}, {1, 2, 3, 4}};
  save_tensors(scratch / "base/model.safetensors", tensors);
  check_refused(train(), {"classifier", R"(model.ignore_weights (or --ignore-weights) to ["score.weight"])"});
  trained({R"(model.ignore_weights=["score.weight"])"});
  require_success(shardwise({"generate", "--model", "base", "--prompt", "a", "--ignore-weights", "score.*"}));
}

TEST_CASE_METHOD(Workshop, "an adapter that PEFT would load wrongly is trained only on request, and merges rightly") {
  const Words changed{"lora.r=2", "model.layer_norm_epsilon=0.01", "data.eval=held.jsonl"};
  check_refused(train(changed), {"model.layer_norm_epsilon", "lora.allow_changed_base", "export --merge"});
  trained(changed + Words{"lora.allow_changed_base=true"});
  require_success(shardwise({"export", "--merge", "out/final", "merged"}));
  CHECK(std::abs(loss_of("merged") - reported_loss()) < 1e-6);
  trained({"lora.r=2", "model.attn_pdrop=0.1", "output_dir=dropout"});
}

TEST_CASE_METHOD(Workshop, "an adapter is not applied to other weights, nor dropped from a model's folder") {
  trained({"lora.r=2", "data.eval=held.jsonl"});
  scratch.copy(scratch / "base", "both");
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors"})
    copy(scratch / "out/final" / name, scratch / "both");
  CHECK(std::abs(loss_of("both") - reported_loss()) < 1e-6);
  check_refused(train({"model.from=both", "output_dir=on"}), {"lora.from"});
  trained({"model.from=both", "lora.from=both", "output_dir=on"});

  trained({"output_dir=other"});
  const Words elsewhere{"model.from=other/final", "lora.from=out/final", "output_dir=moved"};
  check_refused(train(elsewhere), {"are not those", "model.allow_other_base"});
  trained(elsewhere + Words{"model.allow_other_base=true"});
  require_success(
      shardwise({"export", "--merge", "out/final", "merged", "--base", "other/final", "--allow-other-base"}));
}

TEST_CASE_METHOD(Workshop,
                 "new tokens are never left frozen, and an adapter with resized tables loads in every place") {
  // One new token fits the padded tables, and 99 do not.
  const std::string tokenizer = "data.tokenizer=" + (fixtures() / "text/qwen").string();
  trained({"model=null", R"(model={"vocab_size": 500, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 32})",
           tokenizer, "output_dir=wide"});
  write_file(scratch / "wide/final/tokenizer.model", "stands for a SentencePiece model");
  const Words padded{"model.from=wide/final", "lora.r=2", R"(data.add_special_tokens=["<a>"])"};
  check_refused(train(padded), {R"(lora.modules_to_save to ["wte", "lm_head"])"});

  Json tokens = Json::array();
  for (int token = 0; token < 99; ++token) tokens.push_back(fmt::format("<t{}>", token));
  trained(padded + Words{R"(lora.modules_to_save=["wte", "lm_head"])", "data.add_special_tokens=" + json_text(tokens),
                         "data.eval=held.jsonl"});
  check_mentions(text_of(scratch / "out/final/tokenizer_config.json"), {"added_tokens_decoder", "<t98>"});
  // As PEFT saves it after resize_token_embeddings: without our two files, and with no module to save.
  const Path peft = scratch.copy(scratch / "out/final", "peft");
  for (const char* ours : {"base_config.json", "base_model.json"}) remove(peft / ours);
  Json config = read_json_object(peft / "adapter_config.json");
  config["modules_to_save"] = nullptr;
  write_json(peft / "adapter_config.json", config);
  for (const std::string adapter : {"out/final", "peft"}) {
    CHECK(std::abs(loss_of(adapter) - reported_loss()) < 1e-6);
    CHECK(std::abs(loss_of("wide/final", {"lora.from=" + adapter}) - reported_loss()) < 1e-6);
    require_success(shardwise({"export", "--merge", adapter, adapter + "-merged"}));
    CHECK(std::abs(loss_of(adapter + "-merged") - reported_loss()) < 1e-6);
  }
}

TEST_CASE_METHOD(Workshop,
                 "an adapter names no path that its config did not, and still finds its base from elsewhere") {
  trained({"lora.r=2"});
  require_success(shardwise({"export", "out/checkpoint-4", "exported"}));
  for (const char* folder : {"out/final", "exported"}) {
    for (const Path& file : std::filesystem::directory_iterator(scratch / folder))
      CHECK(text_of(file).find(scratch.path().filename()) == std::string::npos);
  }
  require_success(run_process(launcher(0) + Words{"export", "--merge", scratch / "out/final", scratch / "merged"}));
}

TEST_CASE_METHOD(Workshop, "export fills an empty folder in place, and refuses an empty name") {
  trained();
  create_directory(scratch / "here");
  const File before = File::open_folder(scratch / "here");
  require_success(shardwise({"export", "out/checkpoint-4", "here"}));
  CHECK(exists(Path(fmt::format("/proc/self/fd/{}/model.safetensors", before.descriptor()))));
  check_refused(shardwise({"export", "out/checkpoint-4", ""}), {"empty"});
}

TEST_CASE_METHOD(Workshop, "the command cache shows and empties the cache, which a run keeps within its limit") {
  const Words cache{"cache", "--dir", "tokens"};
  trained({"data.cache_dir=tokens", "data.eval=held.jsonl"});
  check_mentions(shardwise(cache).output, {"holds 2 tokenised files"});
  trained({"data.cache_dir=tokens", "data.cache_limit=1", "output_dir=small"});
  check_mentions(shardwise(cache).output, {"holds 1 tokenised file,"});
  check_mentions(shardwise(cache + Words{"--clear"}).output, {"holds 0 tokenised files"});
  CHECK(is_empty(scratch / "tokens"));
}

TEST_CASE_METHOD(Workshop, "Python may greet, and its own error is shown") {
  scratch.write("rows.csv", "prompt,completion\na,b\n");
  permissions(scratch.write("greets", "#!/bin/sh\nprintf 'Loading module\\nno line end'\nexec python3 \"$@\"\n"),
              std::filesystem::perms::owner_all);
  require_success(run("train", {"data.train=rows.csv", "data.cache_dir=cold"}, {"SHARDWISE_PYTHON=./greets"}));
  scratch.write("site/pyarrow/__init__.py", "raise ImportError('numpy is broken')");
  scratch.write("rows.parquet", "PAR1");
  check_refused(run("train", {"data.train=rows.parquet"}, {"PYTHONPATH=site"}), {"ImportError: numpy is broken"});
}

TEST_CASE("tf32 takes effect on a CPU, and start-up says how") {
  const auto run = [](const std::string& tf32) {
    return ProgramRun(0, {"train", "quickstart"},
                      {"data.train=random", "bf16.enabled=false", "max_steps=1", "scheduler=null", tf32});
  };
  const auto first_norm = [](const ProgramRun& one) { return one.metrics().front().at("grad_norm").get<double>(); };
  const ProgramRun rounded = run("tf32=true");
  check_mentions(rounded.exit.output, {"tf32: scaled int16"});
  CHECK(occurrences(rounded.exit.output, "no effect") == 0);
  const double error = relative_error(first_norm(rounded), first_norm(run("tf32=false")));
  CHECK((error > 0 && error < 1e-3));
}

}  // namespace shardwise
