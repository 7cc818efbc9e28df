// Bad input ends every rank with status 2 and one message, before anything is written.
#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("bad input is refused once on several ranks") {
  const Scratch scratch;
  const auto check = [](const Words& assignments, std::initializer_list<std::string> parts) {
    const ProgramRun run(3, {"train", "tied/config.json"}, assignments);
    check_refused(run.exit, parts);
    CHECK_FALSE(exists(run.folder));
  };
  check({"zero_optimization.stge=3"}, {"--set: zero_optimization.stge", "zero_optimization.stage"});
  check({"train_batch_size=8"}, {"train_batch_size is 8", "3 ranks"});
  check({"data.train=nothing/*.bin"}, {"data.train", "nothing/*.bin"});
  check({"data.train=null"}, {"data.train is not set"});
  check({"model.from=no-such-org/no-such-model"}, {"model.from", "hf download no-such-org/no-such-model"});
  check({"model.n_layer=5"}, {"transformer.h.4.ln_1.weight"});
  check({"memory_limit=1MiB"}, {"memory_limit is 1.0 MiB"});
  // Only the last rank looks at this id.
  std::vector<uint16_t> ids(300, 50);
  ids[290] = 101;
  check({"data.eval=" + scratch.write("held out.bin", bytes_of(ids)).string()}, {"held out.bin: token 290 has id 101"});
}

TEST_CASE("text is not read as bytes for a model that has its own tokenizer") {
  const Scratch scratch;
  const Path model = scratch.copy(fixtures() / "tied/model", "model");
  scratch.write("model/tokenizer.json", R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})");
  const Words settings{"model.from=" + model.string(),
                       "data.train=" + scratch.write("a.txt", std::string(99, 'A')).string()};
  check_refused(ProgramRun(0, {"train", "tied/config.json"}, settings).exit, {"tokenizer.json", "input_ids"});
  CHECK(ProgramRun(0, {"train", "tied/config.json"}, settings + Words{"data.tokenizer=bytes"}).exit.status == 0);
}

TEST_CASE("a bad command line is refused") {
  check_refused(run_process(launcher(2) + Words{"train"}), {"configs"});
  check_refused(run_process(launcher(0)), {"train, eval, run, plan"});
  check_refused(run_process(launcher(0) + Words{"trian", "a.json"}), {"trian"});
  check_refused(run_process(launcher(0) + Words{"train", "missing.json"}), {"missing.json", "No such file"});
  check_refused(run_process(launcher(0) + Words{"plan", "tied/config.json", "--ranks", "0"}), {"--ranks"});
  check_refused(ProgramRun(0, {"eval", "tied/config.json"}, {"data.eval=null"}).exit, {"data.eval"});
  check_refused(ProgramRun(2, {"train", "tied/config.json"}, {"output_dir=tied/config.json/out"}).exit,
                {"output_dir", "cannot be written"});
}

TEST_CASE("tasks that MPI cannot see are refused") {
  check_refused(run_process(Words{"SLURM_STEP_NUM_TASKS=4"} + launcher(0) + Words{"train", "tied/config.json"}),
                {"4 tasks", "srun --mpi=pmix"});
  const Words selftest = launcher(0) + Words{"selftest"};
  check_refused(run_process(Words{"WORLD_SIZE=2", "LOCAL_RANK=0"} + selftest), {"2 tasks", "torchrun", "mpirun"});
  require_success(run_process(Words{"WORLD_SIZE=2"} + selftest));
}

TEST_CASE("ranks with different strategies are refused") {
  const Scratch scratch;
  const Words arguments{"train", "tied/config.json", "--set", "output_dir=" + scratch.path().string()};
  const Words odd_launcher = launcher_with_odd_rank(R"(set -- "$@" --set zero_optimization.stage=3)");
  check_refused(run_process(odd_launcher + arguments), {"rank 1", "same configs"});
}

}  // namespace shardwise
