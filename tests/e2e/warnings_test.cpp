// What start-up says about data and memory that is legal, but not what a user would expect.
#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("a plain run gets no warning") {
  CHECK(occurrences(ProgramRun(0, {"train", "tied/config.json"}).exit.output, "warning") == 0);
}

TEST_CASE("data.format is refused for files that hold no rows") {
  check_refused(ProgramRun(0, {"train", "tied/config.json"}, {"data.format=messages"}).exit,
                {"data.format", "tied/train.bin holds no JSON rows"});
}

TEST_CASE("a user's text cannot steer the terminal") {
  const Scratch scratch;
  const Path rows = scratch.write("a.jsonl", R"({"prompt": "a", "completion": "\u009b31m\u007f\u202e\u001b"})");
  const ProgramRun run(
      0, {"train", scratch.write("run.json", R"({"model": {"n_layer": 1, "n_embd": 12, "vocab_size": 257}})")},
      {"data.train=" + rows.string()});
  check_mentions(run.exit.output, {"a⟦?31m?\?\?<|endoftext|>⟧"});
  check_refused(run_process(launcher(0) + Words{"generate", "--model", run.folder / "final", "--prompt", "a",
                                                "--temperature", "nan"}),
                {"--temperature"});
}

TEST_CASE("plan leaves a stated host's system its share, and gives paths as they are") {
  const auto plan = [](const char* host) {
    return run_process(launcher(0) + Words{"plan", "tied/config.json", "--json", "--host-memory", host, "--set",
                                           "model=null", "--set", "model.n_layer=12", "--set",
                                           R"(output_dir="a\u202bb")"});
  };
  const Exit ample = plan("64GiB");
  require_success(ample);
  const Json json = parse_own_json(ample.output);
  CHECK(json["config"]["output_dir"] ==
        "a\xe2\x80\xab"
        "b");
  const int64_t arenas = json["device_bytes"].get<int64_t>() + json["host_bytes"].get<int64_t>();
  check_refused(plan(std::to_string(arenas * 11 / 10).c_str()), {"is left for them"});
  require_success(plan(std::to_string(arenas * 3 / 2).c_str()));
}

TEST_CASE("a plan that is large itself is counted, and only its waves can make it so") {
  const auto plan = [](const std::string& batch, const std::string& wave) {
    return run_process(launcher(0) + Words{"plan", "tied/config.json", "--set", "train_micro_batch_size_per_gpu=1",
                                           "--set", "train_batch_size=" + batch, "--set", "accumulation_wave=" + wave})
        .output;
  };
  CHECK(occurrences(plan("8", "all"), "the plan itself") == 0);
  CHECK(occurrences(plan("4096", "1"), "the plan itself") == 0);
  CHECK(occurrences(plan("4096", "all"), "the plan itself") == 1);
}

}  // namespace shardwise
