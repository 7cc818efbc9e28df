// A run writes, replaces and removes only what is its own.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Starts a long run, and runs the shell commands while that is suspended. In them, "$@" is its command. It then lets
// the run go on, and asks it to save and stop.
Exit while_suspended(const LongRun& run, const std::string& commands, const Words& more = {}) {
  const std::string script = fmt::format(
      R"(out='{}'; "$@" & run=$!; until grep -qs loss "$out/metrics.jsonl"; do sleep 0.02; done; kill -STOP $run
         {}
         kill -CONT $run; kill -USR1 $run; wait $run)",
      run.folder.string(), commands);
  return run_process(Words{"sh", "-c", script, "sh"} + launcher(0) +
                     run.arguments(more + Words{"max_steps=1000000", "save_steps=0"}));
}

Exit in_shell(const std::string& script, const Words& arguments) {
  return run_process(Words{"sh", "-c", script, "sh"} + launcher(0) + arguments);
}

}  // namespace

TEST_CASE("a run follows its output_dir when that is moved, and leaves the one in its place alone") {
  const LongRun run;
  const Exit exit = while_suspended(
      run,
      R"(mv "$out" "$out.old"; "$@" --set max_steps=2 --set save_steps=1 --set seed=7; ls -lR --full-time "$out" > "$out.listing")");
  INFO(exit.output);
  CHECK(exit.status == 75);
  CHECK(run_process({"ls", "-lR", "--full-time", run.folder}).output == text_of(run.scratch / "out.listing"));
  const int step = lines_of(run.scratch / "out.old/metrics.jsonl").back().at("step");
  CHECK(exists(run.scratch / fmt::format("out.old/checkpoint-{}/manifest.json", step)));
}

TEST_CASE("a run whose output_dir is removed writes nothing into a new one") {
  const LongRun run;
  const Exit exit = while_suspended(run, R"(rm -r "$out"; mkdir "$out")");
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"was removed while the run was going"});
  CHECK(is_empty(run.folder));
}

TEST_CASE("an output_dir stays locked when its lock file is removed") {
  const Exit exit = while_suspended(LongRun(), R"(rm "$out/.lock"; "$@" --set max_steps=2)");
  CHECK(exit.status == 75);
  check_mentions(exit.output, {"in use by a run that is still going"});
}

TEST_CASE("the tokenizer is saved although its folder has gone since the start") {
  const LongRun run;
  const Path source = run.scratch.copy(fixtures() / "text/qwen", "source");
  CHECK(while_suspended(run, R"(rm -r "$out/../source")", {"data.tokenizer=" + source.string()}).status == 75);
  CHECK(text_of(run.folder / ("checkpoint-" + run.checkpoints().at(0)) / "tokenizer.json") ==
        text_of(fixtures() / "text/qwen/tokenizer.json"));
}

TEST_CASE("pruning removes only the files that a checkpoint lists") {
  const LongRun run({"save_steps=2"});
  run.run_to(4, 0);
  const Path inside = run.scratch.write("out/checkpoint-4/mine/notes.txt", "mine");
  const Path beside = run.scratch.write("out/checkpoint-1/notes.txt", "mine");
  CHECK(run.run(0).checkpoints() == Words{"1", "10", "4", "8"});
  CHECK(text_of(inside) + text_of(beside) == "minemine");
  CHECK_FALSE(exists(run.folder / "checkpoint-4/rank-00000.safetensors"));
}

TEST_CASE("an option that names a file to write replaces no file of another kind") {
  const Scratch scratch;
  const Path config = scratch.write("run.json", text_of(fixtures() / "tied/config.json"));
  check_refused(run_process(launcher(0) + Words{"plan", config, "--trace", config}), {"--trace", "not replaced"});
  check_refused(run_process(launcher(0) + Words{"calibrate", "--output", config}), {"--output", "not replaced"});
  CHECK(text_of(config) == text_of(fixtures() / "tied/config.json"));
  for (int time = 0; time < 2; ++time)
    require_success(run_process(launcher(0) + Words{"plan", config, "--trace", scratch / "trace.json"}));
}

TEST_CASE("closed standard streams spoil no file, and a result that cannot be printed is an error") {
  const LongRun run;
  CHECK(in_shell(R"("$@" <&- >&- 2>&-)", run.arguments()).status == 0);
  CHECK(run.outcome() == LongRun().run(0).outcome());
  const Exit full = in_shell(R"("$@" > /dev/full)", {"plan", "tied/config.json", "--json"});
  CHECK(full.status == 1);
  check_mentions(full.output, {"standard output", "No space left"});
}

TEST_CASE("a warm cache serves although nothing can be written to it") {
  const Scratch scratch;
  const Path text = scratch.write("a.txt", std::string(17 << 20, 'a'));
  last_write_time(text, last_write_time(text) - std::chrono::hours(1));
  const Words settings{"data.eval=null", "max_steps=2", "data.cache_dir=" + (scratch / "kept").string()};
  const Words train{"train", "tied/config.json", "--set", "data.train=" + (scratch / "b.txt").string(),
                    "--set", "model.from=null",  "--set", R"(model={"n_layer": 1, "n_embd": 12, "vocab_size": 257})"};
  copy_file(text, scratch / "b.txt");
  require_success(ProgramRun(0, train, settings).exit);
  rename(text, scratch / "b.txt");
  Words command = Words{"env", fmt::format("LD_PRELOAD={}", FAILING_DISK), fmt::format("FAULT=pwrite 1 {}", EROFS),
                        "FAULT_PATH=kept/", "FAULT_RANK="} +
                  launcher(0) + train;
  for (const std::string& setting : settings + Words{"output_dir=" + (scratch / "out").string()})
    command = command + Words{"--set", setting};
  require_success(run_process(command));
}

TEST_CASE("a model of many shards is written and read with few descriptors") {
  const LongRun run({"model.from=null", R"(model={"n_layer": 12, "n_embd": 12, "vocab_size": 101})", "max_steps=2",
                     "max_shard_size=1"});
  require_success(in_shell(R"(ulimit -n 64; "$@")", run.arguments()));
  require_success(in_shell(R"(ulimit -n 64; "$@")",
                           {"eval", "tied/config.json", "--set", "model.from=" + (run.folder / "final").string(),
                            "--set", "output_dir=" + run.folder.string()}));
}

}  // namespace shardwise
