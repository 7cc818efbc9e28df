// Stopping and going on, against a run that never stopped.
#include <sys/file.h>

#include <fstream>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("a run that stops and resumes changes no bit") {
  // Step 2 is in the warm-up, 5 in the decay and the second epoch, and with 41 samples a step, 2 ends an epoch.
  const Words settings = GENERATE(Words{}, Words{"zero_optimization.stage=1", "bf16.enabled=true"},
                                  Words{"zero_optimization.stage=3", "zero_optimization.offload_optimizer.device=cpu",
                                        "data.eval=null", "data.eval_fraction=0.122"});
  const LongRun stopped(settings);
  for (const int step : {2, 3, 5}) {
    stopped.run_to(step, 2);
    const std::string log = text_of(stopped.folder / "metrics.jsonl");
    std::ofstream(stopped.folder / "metrics.jsonl", std::ios::app) << R"({"step":9,"loss":1})" << "\n{\"ste";
    stopped.run_to(step, 2);
    CHECK(text_of(stopped.folder / "metrics.jsonl") == log);
  }
  CHECK(stopped.run(2).outcome() == LongRun(settings).run(2).outcome());
  CHECK(stopped.checkpoints() == Words{"10", "5"});
}

TEST_CASE("the loss scale and the master weights come back") {
  const Words settings{"fp16.enabled=true", "fp16.initial_scale_power=20", "fp16.loss_scale_window=2", "max_steps=24"};
  const LongRun straight(settings);
  const std::string expected = straight.run(0).outcome();
  std::string moves;
  double scale = 1 << 20;
  for (const Json& line : lines_of(straight.folder / "metrics.jsonl")) {
    const double before = std::exchange(scale, line.value("loss_scale", scale));
    if (scale != before) moves += scale > before ? "up " : "down ";
  }
  check_mentions(moves, {"down up", "up down"});
  const LongRun stopped(settings);
  // A run that ends before its first update fails, but has saved its state.
  for (int step = 2; step < 24; ++step) {
    stopped.start(0, {"max_steps=" + std::to_string(step)});
    REQUIRE(exists(stopped.folder / ("checkpoint-" + std::to_string(step))));
  }
  CHECK(stopped.run(0).outcome() == expected);
}

TEST_CASE("a checkpoint holds its own step and exports as that step's final") {
  const Words settings{"zero_optimization.stage=3", "zero_optimization.offload_optimizer.device=cpu", "save_steps=2",
                       "save_total_limit=9", "save_dtype=bf16"};
  const LongRun whole(settings);
  whole.run(3);
  for (const std::string step : {"2", "4"}) {
    const LongRun ended(settings);
    ended.run(3, {"max_steps=" + step});
    const Path name = Path("checkpoint-" + step) / "rank-00001.safetensors";
    CHECK((text_of(whole.folder / name) == text_of(ended.folder / name)));
    const Words command =
        launcher(0) + Words{"export", whole.folder / name.parent_path(), whole.scratch / step / "a model/"};
    CHECK(run_process(command).status == 0);
    for (const char* file : {"model.safetensors", "config.json"})
      CHECK((text_of(whole.scratch / step / "a model" / file) == text_of(ended.folder / "final" / file)));
    check_refused(run_process(command), {"exists already"});
  }
  check_refused(run_process(launcher(0) + Words{"export", whole.folder, whole.scratch / "other"}), {"no checkpoint"});
  check_refused(LongRun().start(0, {"model.from=" + (whole.folder / "checkpoint-2").string()}), {"shardwise export"});
}

TEST_CASE("a reproducible run goes on with other ranks and strategies to the same bits") {
  const Words settings{"reproducible=true", "train_micro_batch_size_per_gpu=1",
                       GENERATE("bf16.enabled=true", "seed=7")};
  const LongRun moved(settings);
  moved.run_to(2, 4, {"zero_optimization.stage=3", "tensor_fusion=false"});
  moved.run_to(4, 3, {"zero_optimization.stage=2", "zero_optimization.offload_optimizer.device=cpu"});
  moved.run_to(6, 0, {"threads=2", "accumulation_wave=5"});
  moved.run_to(8, 6, {"recompute.level=4"});
  CHECK(moved.run(2, {"zero_optimization.stage=1"}).outcome() == LongRun(settings).run(0).outcome());
}

TEST_CASE("without reproducible other ranks take the same samples with the same moments") {
  const ProgramRun straight(0, {"train", "qwen3/config.json"}, {"data.shuffle=true"});
  const ProgramRun first(3, {"train", "qwen3/config.json"},
                         {"data.shuffle=true", "max_steps=4", "zero_optimization.stage=3"});
  for (const int ranks : {1, 2, 4}) {
    const ProgramRun rest(ranks, {"train", "qwen3/config.json"},
                          {"data.shuffle=true", "resume_from_checkpoint=" + (first.folder / "checkpoint-4").string()});
    CHECK(rest.metrics().front().at("step") == 5);
    const SavedTensors weights = rest.weights();
    for (const auto& [name, tensor] : straight.weights())
      CHECK(largest_difference(weights.at(name).values, tensor.values) < 1e-5);
  }
}

TEST_CASE("a checkpoint moves between the CPU and GPUs", "[.emulated]") {
  const Words settings{"reproducible=true", "max_steps=4", "eval_steps=2", "bf16.enabled=true"};
  const LongRun moved(settings);
  moved.run_to(2, 3,
               {"zero_optimization.stage=3", "zero_optimization.offload_optimizer.device=cpu", "accumulation_wave=2"});
  CHECK(moved.run(2, {"zero_optimization.stage=1"}).outcome() == LongRun(settings).run(0).outcome());

  const LongRun mixed({"max_steps=4", "eval_steps=2"});
  mixed.run_to(2, 2, {"device=cpu"});
  mixed.run_to(3, 0, {"device=cuda"});
  const SavedTensors weights = load_tensors(mixed.run(3, {"device=cpu"}).folder / "final");
  const LongRun straight({"max_steps=4", "device=cpu"});
  for (const auto& [name, tensor] : load_tensors(straight.run(0).folder / "final")) {
    CHECK(largest_difference(weights.at(name).values, tensor.values) < 1e-4);
  }
}

TEST_CASE("a change to the maths is refused by name and touches nothing") {
  const LongRun run;
  run.run_to(2, 0);
  const auto listing = [&] {
    std::map<Path, std::string> files;
    for (const Path& path : std::filesystem::recursive_directory_iterator(run.folder))
      files[path] = is_directory(path) ? "" : text_of(path);
    return files;
  };
  const auto before = listing();
  const Path model = run.scratch.copy(fixtures() / "tied/model", "model");
  const Path other = run.scratch.copy(fixtures() / "tied/model", "other");
  copy_file(fixtures() / "tied/expected/final/model.safetensors", other / "model.safetensors",
            std::filesystem::copy_options::overwrite_existing);
  for (const std::string& change :
       Words{"optimizer.params.lr=1", "seed=1", "train_batch_size=6", "data.shuffle=false", "bf16.enabled=true",
             "model.resid_pdrop=0", "data.train=relu/train.bin", "data.sequence_length=5", "scheduler=null",
             "scheduler.params.total_num_steps=11", "reproducible=true", "tf32=true", "model.from=" + other.string()}) {
    check_refused(run.start(0, {change}), {"  " + change.substr(0, change.find('=')), "resume_with_changes"});
  }
  check_refused(run.start(0, {"resume_with_changes=true", "model.n_layer=3", "model.ignore_weights=*"}),
                {"another model"});
  check_refused(run.start(0, {"max_steps=1"}), {"already at step 2"});
  check_refused(run.start(0, {"resume_from_checkpoint=false"}), {"holds a run"});
  check_refused(run.start(0, {"resume_from_checkpoint=nowhere"}), {"resume_from_checkpoint", "nowhere"});
  {
    const File lock = File::open(run.folder / ".lock");
    REQUIRE(::flock(lock.descriptor(), LOCK_EX) == 0);
    check_refused(run.start(2), {"in use"});
  }
  CHECK((listing() == before));

  // Files may move, and a smaller batch goes on from the same sample.
  run.run_to(3, 0,
             {"model.from=" + model.string(),
              "data.train=" + run.scratch.copy(fixtures() / "tied/train.bin", "a.bin").string()});
  check_mentions(run.start(0, {"resume_with_changes=true", "train_batch_size=6"}).output,
                 {"warning", "train_batch_size is 6, but was 12"});
  CHECK(read_json_object(run.folder / "checkpoint-10/manifest.json").at("samples") == 3 * 12 + 7 * 6);
}

TEST_CASE("a finished run trains nothing and a longer one goes on") {
  const LongRun run({"scheduler.params.total_num_steps=null", "max_steps=6"});
  const std::string outcome = run.run(2).outcome();
  check_mentions(run.start(3).output, {"nothing was trained"});
  CHECK(run.outcome() == outcome);
  const std::string weights = text_of(run.folder / "final/model.safetensors");
  // Update 7 of a cosine over 12 steps, after 3 of warm-up.
  check_mentions(run.start(2, {"max_steps=12"}).output,
                 {"after step 6 of 12, at a learning rate of 0.003875", "Trained 6 steps", "earlier-1"});
  CHECK((text_of(run.folder / "earlier-1/final/model.safetensors") == weights));
  CHECK(lines_of(run.folder / "metrics.jsonl").size() == 24);
}

TEST_CASE("a run that finished before a key existed is still finished") {
  const LongRun run({"max_steps=2", "save_steps=0"});
  Json config = read_json_object(run.run(0).folder / "resolved_config.json");
  REQUIRE(config.erase("tf32") == 1);
  write_json(run.folder / "resolved_config.json", config);
  check_mentions(run.start(0).output, {"nothing was trained"});
  check_refused(run.start(0, {"tf32=true"}), {"other settings"});
}

TEST_CASE("more epochs go on after a short last step") {
  const LongRun run({"max_steps=null", "scheduler=null", "data.eval=null"});
  run.run(0).run(2, {"num_train_epochs=2"});
  CHECK(read_json_object(run.folder / "checkpoint-8/manifest.json").at("samples") == 82);
}

TEST_CASE("going back beside a later checkpoint keeps the new saves and the old") {
  const LongRun run({"save_steps=2", "save_total_limit=9"});
  const std::string outcome = run.run(0).outcome();
  const Words back{"resume_from_checkpoint=" + (run.folder / "checkpoint-2").string(), "save_total_limit=1"};
  run.run_to(4, 0, back);
  CHECK(run.checkpoints() == Words{"4"});
  CHECK(exists(run.folder / "earlier-1/checkpoint-10/manifest.json"));
  CHECK(lines_of(run.folder / "earlier-1/metrics.jsonl").size() == 20);
  check_mentions(run.start(0, back).output, {"after step 4"});
  CHECK(run.outcome() == outcome);

  const LongRun other;
  other.run_to(2, 0);
  check_refused(other.start(0, {"resume_from_checkpoint=" + (run.folder / "checkpoint-10").string()}), {"another run"});
}

// Never remake this fixture: it stands for what users have stored.
TEST_CASE("a checkpoint of format version 1 resumes and exports") {
  const Path stored = fixtures() / "checkpoint-v1";
  const ProgramRun run(GENERATE(0, 3), {"train", "qwen2/config.json"}, {"resume_from_checkpoint=" + stored.string()});
  const SavedTensors weights = run.weights();
  for (const auto& [name, tensor] : load_tensors(fixtures() / "qwen2/expected/final")) {
    CHECK(largest_difference(weights.at(name).values, tensor.values) < 1e-4);
  }
  // It is older than `tf32`, and so counts as having had the default.
  check_refused(
      ProgramRun(0, {"train", "qwen2/config.json"}, {"resume_from_checkpoint=" + stored.string(), "tf32=true"}).exit,
      {"tf32 is true, but was false"});
  CHECK(run_process(launcher(0) + Words{"export", stored, run.scratch / "model"}).status == 0);
  const ProgramRun evaluation(0, {"eval", "qwen2/config.json"}, {"model.from=" + (run.scratch / "model").string()});
  const double expected = lines_of(fixtures() / "qwen2/expected/metrics.jsonl").at(4).at("eval_loss");
  CHECK(std::abs(evaluation.json("eval.json").at("eval_loss").get<double>() - expected) < 2e-5);
}

}  // namespace shardwise
