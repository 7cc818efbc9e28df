// What start-up says about data and memory that is legal, but not what a user would expect.
#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("an evaluation file among the training files gets a warning") {
  const Words train{"train", "tied/config.json"};
  check_mentions(Run(2, train, {"data.train=tied/*.bin"}).exit.output,
                 {"warning: tied/eval.bin is in both data.train and data.eval"});
  CHECK(occurrences(Run(0, train).exit.output, "warning") == 0);
}

TEST_CASE("data.format is refused for files that hold no rows") {
  check_refused(Run(0, {"train", "tied/config.json"}, {"data.format=messages"}).exit,
                {"data.format", "tied/train.bin holds no JSON rows"});
}

TEST_CASE("a user's text cannot steer the terminal") {
  const Scratch scratch;
  const Path rows = scratch.write("a.jsonl", R"({"prompt": "a", "completion": "\u009b31m\u007f\u202e\u001b"})");
  const Run run(0,
                {"train", scratch.write("run.json", R"({"model": {"n_layer": 1, "n_embd": 12, "vocab_size": 257}})")},
                {"data.train=" + rows.string()});
  check_mentions(run.exit.output, {"a⟦?31m?\?\?<|endoftext|>⟧"});
  check_refused(run_process(launcher(0) + Words{"generate", "--model", run.folder / "final", "--prompt", "a",
                                                "--temperature", "nan"}),
                {"--temperature"});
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
