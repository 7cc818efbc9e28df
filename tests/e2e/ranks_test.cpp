// --ranks, which starts mpirun, and how a run is stopped with and without it.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// As a terminal does on Ctrl-C, it sends SIGINT to the whole process group, once the run has logged a step.
Exit interrupt(const LongRun& run, const Words& command) {
  const std::string script = R"(set -m; log=$1; shift; "$@" & )"
                             R"(until [ -s "$log" ]; do sleep 0.02; done; kill -INT -- -$!; wait $!)";
  return run_process(Words{"bash", "-c", script, "bash", run.folder / "metrics.jsonl"} + command);
}

}  // namespace

TEST_CASE("with --ranks, Ctrl-C saves, and the run goes on as if under mpirun", "[any MPI]") {
  const Words endless{"max_steps=1000000", "eval_steps=5", "logging_steps=1000", "threads=1"};
  const LongRun run(endless);
  const Exit exit = interrupt(run, launcher(0) + run.arguments() + Words{"--ranks", "3"});
  check_mentions(exit.output, {"3 ranks", "Ctrl-C saves and stops", "with nothing lost"});
  CHECK(occurrences(exit.output, "-----") == 0);  // mpirun's report of a crash
  REQUIRE(exit.status == 75);
  const int step = lines_of(run.folder / "metrics.jsonl").back().at("step");
  CHECK(exists(run.folder / fmt::format("checkpoint-{}", step)));

  const Words end{fmt::format("max_steps={}", step + 2)};
  require_success(run_process(launcher(0) + run.arguments(end) + Words{"--ranks=3"}));
  CHECK(run.outcome() == LongRun(endless).run(3, end).outcome());
}

TEST_CASE("under plain mpirun, start-up says how to stop and save") {
  check_mentions(LongRun({"max_steps=2"}).start(2).output, {"to stop    `kill -USR1 ", "Ctrl-C leaves no time"});
}

TEST_CASE("with --ranks, eval runs on so many and bad input is refused once", "[any MPI]") {
  check_mentions(ProgramRun(0, {"eval", "tied/config.json", "--ranks", "2"}).exit.output, {"2 ranks", "eval loss"});
  check_refused(ProgramRun(0, {"train", "tied/config.json", "--ranks", "5"}).exit, {"train_batch_size", "5 ranks"});
}

TEST_CASE("an mpirun that fails by itself is quoted, and not taken for a killed rank") {
  const Scratch scratch;
  const std::string rule(74, '-');
  permissions(
      scratch.write("mpirun", fmt::format("#!/bin/sh\nprintf '%s\\n' {0} 'No network.' {0} >&2\nexit 213\n", rule)),
      std::filesystem::perms::owner_all);
  const Exit exit =
      run_process(Words{"PATH=" + scratch.path().string()} + launcher(0) + Words{"selftest", "--ranks", "2"});
  CHECK(exit.status == 1);
  check_mentions(exit.output, {rule + "\nNo network.\n" + rule, "mpirun could not start the ranks"});
}

TEST_CASE("a signal that comes before mpirun has started the ranks is repeated") {
  // This mpirun has the signal sent, loses it, and only then listens.
  const Scratch scratch;
  permissions(scratch.write("mpirun", R"sh(#!/bin/sh
    trap 'trap "exit 75" USR1' USR1
    kill -TERM $PPID
    for tick in $(seq 200); do sleep 0.1; done)sh"),
              std::filesystem::perms::owner_all);
  const Words path{"PATH=" + scratch.path().string() + ":" + environment("PATH")};
  CHECK(run_process(path + launcher(0) + Words{"train", "tied/config.json", "--ranks", "2"}).status == 75);
}

TEST_CASE("a --ranks that cannot be honoured is refused") {
  check_refused(ProgramRun(2, {"train", "tied/config.json", "--ranks", "3"}).exit,
                {"--ranks is 3", "already started 2 ranks"});
  check_refused(run_process(Words{"PATH=/nowhere"} + launcher(0) + Words{"selftest", "--ranks", "2"}),
                {"needs Open MPI"});
}

}  // namespace shardwise
