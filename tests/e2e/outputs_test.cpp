// What a run prints and leaves in its output_dir.
#include <sys/file.h>

#include "e2e/long_run.h"
#include "runtime/cpu/cores.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Words tied() { return {"train", "tied/config.json"}; }

// A small fresh model on a text.
struct TextRun {
  Scratch scratch;
  Path text = scratch.write("my text.txt", [] {
    std::string lines;
    for (int line = 0; line < 300; ++line) lines += "the quick brown fox jumps over the lazy dog\n";
    return lines;
  }());
  Words arguments{"train", scratch.write("run.json", R"({
    "model": {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2, "resid_pdrop": 0.1},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}, "zero_optimization": {"stage": 3}})"),
                  "--set", "data.train=" + text.string()};
};

}  // namespace

TEST_CASE("a model goes in and out of three ranks unchanged") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "tied/model", "model");
  SavedTensors tensors = load_tensors(model);
  tensors.at("transformer.ln_f.bias").values[0] = 0;
  save_tensors(model / "model.safetensors", tensors);
  const ProgramRun run(
      3, tied(),
      one_negligible_step() + Words{"zero_optimization.stage=3", "bf16.enabled=true", "model.from=" + model.string()});
  SavedTensors saved = run.weights();
  saved.at("transformer.ln_f.bias").values[0] = 0;
  CHECK((saved == tensors));
  Json config = run.json("final/config.json");
  config.erase("torch_dtype");
  CHECK(config == read_json_object(fixtures() / "tied/model/config.json"));
}

TEST_CASE("final has the source's names and tokenizer, and the type that is asked for") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "relu/model", "model");
  SavedTensors bare;
  for (const auto& [name, tensor] : load_tensors(model)) bare[name.substr(name.find('.') + 1)] = tensor;
  bare.at("ln_f.bias").values[0] = 0;
  save_tensors(model / "model.safetensors", bare, "bf16");
  scratch.write("model/tokenizer.json", R"({"model": {"merges": ["a b"]}})");
  const Words settings = one_negligible_step() + Words{"model.from=" + model.string()};
  const ProgramRun run(2, {"train", "relu/config.json"}, settings + Words{"save_dtype=bf16"});
  SavedTensors saved = run.weights();
  saved.at("ln_f.bias").values[0] = 0;
  CHECK((saved == load_tensors(model)));
  CHECK(run.json("final/config.json").at("dtype") == "bfloat16");
  CHECK(text_of(run.folder / "final/tokenizer.json") == text_of(model / "tokenizer.json"));
  const ProgramRun wide(0, {"train", "relu/config.json"}, settings);
  CHECK(wide.json("final/config.json").at("dtype") == "float32");
  check_mentions(text_of(wide.folder / "final/model.safetensors").substr(0, 400), {"F32"});
}

TEST_CASE("padding enters neither the softmax nor the export") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "tied/model", "model");
  SavedTensors tensors = load_tensors(model);
  std::ranges::fill(tensors["transformer.wte.weight"].values, 0);
  save_tensors(model / "model.safetensors", tensors);
  const ProgramRun run(3, tied(), {"model.from=" + model.string(), "zero_optimization.stage=3", "max_steps=2"});
  CHECK(std::abs(run.metrics().at(0).at("loss").get<double>() - std::log(101)) < 1e-6);
  CHECK(run.weights().at("transformer.wte.weight").shape == std::vector<int64_t>{101, 21});
}

TEST_CASE_METHOD(TextRun, "a fresh model learns a text and its resolved config repeats the run") {
  const ProgramRun run(2, arguments, {"num_train_epochs=2", "logging_steps=20"});
  const std::vector<Json> metrics = run.metrics();
  CHECK(metrics.size() == 52);  // 412 samples twice, 16 a step: the last step is short
  CHECK(std::abs(metrics.front().at("loss").get<double>() - std::log(257)) < 0.1);
  CHECK(metrics.back().at("loss") < 1);
  check_mentions(run.exit.output,
                 {"stage 3", "fp32", "text as bytes", "0.01, constant", "step 20/52  loss", "tokens/s"});
  CHECK(occurrences(run.exit.output, "/52  loss") == 4);
  CHECK(run.exit.output.find_first_of("\r\x1b") == std::string::npos);

  const ProgramRun again(2, {"train", run.folder / "resolved_config.json"});
  CHECK(without_speed(again.metrics()) == without_speed(metrics));
  CHECK((again.weights() == run.weights()));
  CHECK(occurrences(again.exit.output, "no effect") == 0);

  // final/ knows that its tokenizer is bytes.
  const ProgramRun onwards(0, arguments, {"model.from=" + (run.folder / "final").string(), "max_steps=1"});
  CHECK(onwards.metrics().at(0).at("loss") < 1);
  CHECK(onwards.json("final/tokenizer.json")["model"]["vocab"].at("Ġ") == ' ');
}

TEST_CASE_METHOD(TextRun, "a terminal gets a progress bar") {
  std::string command;
  for (const std::string& word :
       launcher(GENERATE(0, 2)) + arguments + Words{"--set", "output_dir=" + (scratch / "out").string()}) {
    command += " '" + word + "'";
  }
  const Exit exit = run_process({"TERM=xterm", "script", "--quiet", "--return", "--command", command, "/dev/null"});
  CHECK(exit.status == 0);
  check_mentions(exit.output, {"\r\x1b[K", "░ 1/", "left"});
}

TEST_CASE("a binding that leaves cores idle is named") {
  const Scratch scratch;
  const auto warnings = [&](const char* binding) {
    const Words output{"--set", "output_dir=" + (scratch / binding).string()};
    return occurrences(run_process(launcher(1, {"--bind-to", binding}) + tied() + output).output, "`--bind-to none`");
  };
  const CoreShare share = share_cores(*make_single_rank_communicator());
  CHECK(warnings("core") == (share.threads + share.idle_cores > 1 ? 1 : 0));
  if (share.idle_cores == 0) CHECK(warnings("none") == 0);
}

TEST_CASE("without checkpoints nothing that an earlier run left is lost") {
  const ProgramRun first(0, tied(), {"save_steps=0"});
  const std::string metrics = text_of(first.folder / "metrics.jsonl");
  const auto again = [&](const Words& more) {
    return run_process(launcher(0) + tied() + Words{"--set", "output_dir=" + first.folder.string()} + more);
  };
  const Exit same = again({});
  CHECK(same.status == 0);
  check_mentions(same.output, {"nothing was trained"});
  CHECK(again({"--set", "max_steps=9"}).status == 2);
  CHECK(text_of(first.folder / "metrics.jsonl") == metrics);

  remove_all(first.folder / "final");
  CHECK(again({"--set", "resume_from_checkpoint=false"}).status == 2);
  {
    const File lock = File::open(first.folder / ".lock");
    REQUIRE(::flock(lock.descriptor(), LOCK_EX) == 0);
    check_mentions(again({}).output, {"error", "in use"});
  }
  CHECK(again({}).status == 0);
  CHECK(text_of(first.folder / "interrupted-1/metrics.jsonl") == metrics);
}

TEST_CASE("each skip is logged and the limit ends the run") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "tied/model", "model");
  SavedTensors tensors = load_tensors(model);
  tensors["transformer.h.2.mlp.c_fc.bias"].values[3] = NAN;
  save_tensors(model / "model.safetensors", tensors);
  const ProgramRun run(
      2, tied(), {"model.from=" + model.string(), "max_skipped_steps=3", GENERATE("bf16.enabled=true", "seed=1")});
  CHECK(run.exit.status == 1);
  CHECK(occurrences(run.exit.output, "skipped: the gradient is not finite") == 3);
  CHECK(occurrences(run.exit.output, "error: ") == 1);
  const std::vector<Json> lines = lines_of(run.folder / "metrics.jsonl");
  CHECK(std::ranges::count_if(lines, [](const Json& line) { return line.value("skipped", false); }) == 3);
  CHECK_FALSE(exists(run.folder / "final"));
}

TEST_CASE("fp16 finds its loss scale") {
  const ProgramRun run(
      2, tied(),
      {"fp16.enabled=true", "fp16.initial_scale_power=26", "fp16.hysteresis=1", "max_steps=12", "data.eval=null"});
  const std::vector<Json> lines = run.metrics();
  const auto first = std::ranges::find_if(lines, [](const Json& line) { return !line.contains("skipped"); });
  REQUIRE(first != lines.begin());
  REQUIRE(first != lines.end());
  CHECK(first->at("loss_scale") == std::exp2(26 - (first - lines.begin())));
  CHECK(first->at("lr") == 0);  // the schedule has not moved
}

TEST_CASE("a write that fails ends every rank and leaves no final") {
  const Scratch scratch;
  // Rank 0 may write only small files. That would include the shared memory of MPI, so the ranks use loopback.
  const Words settings{
      "--set", "output_dir=" + scratch.path().string(), "--set", "zero_optimization.stage=3", "--set", "save_steps=0"};
  const Words loopback{"--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"};
  const Exit exit = run_process(launcher_with_odd_rank("ulimit -f 40", loopback) + tied() + settings);
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"error: ", "model.safetensors: cannot write"});
  CHECK_FALSE(exists(scratch / "final"));
}

}  // namespace shardwise
