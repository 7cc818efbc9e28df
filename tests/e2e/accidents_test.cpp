// Kills, signals, failing disks and damaged files.
#include <fmt/format.h>

#include <random>

#include "e2e/long_run.h"
#include "runtime/io/hash.h"
#include "sharding/training/checkpoint.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Words failing(const std::string& fault, const std::string& path, const std::string& rank = "") {
  return {"env", std::string("LD_PRELOAD=") + FAILING_DISK, "FAULT=" + fault, "FAULT_PATH=" + path,
          "FAULT_RANK=" + rank};
}

// Of `ranks`, rank 1 runs the shell commands first.
Words with_prelude(int ranks, const std::string& commands, const Words& mpirun_flags = {}) {
  return launcher_with_odd_rank(commands, mpirun_flags, ranks, 1);
}

// Sends itself the signal once the log has `word` in it.
std::string signal_at(const LongRun& run, const std::string& word, const std::string& signal) {
  return fmt::format("(until grep -qs '{}' '{}'; do sleep 0.02; done; kill -{} $$) & :", word,
                     (run.folder / "metrics.jsonl").string(), signal);
}

Words endless() { return {"max_steps=1000000", "eval_steps=5", "logging_steps=1000"}; }

}  // namespace

TEST_CASE("a kill at any call of a save leaves the last whole checkpoint") {
  const Words settings{"model.n_layer=1",   R"(model.ignore_weights=["*.h.[1-3].*"])",
                       "scheduler=null",    "data.eval=null",
                       "max_steps=3",       "save_steps=1",
                       "save_total_limit=1"};
  const std::string expected = LongRun(settings).run(0).outcome();
  const LongRun begun(settings);
  begun.run_to(1, 0);
  int kills = 0;
  for (int status = -1; status != 0; ++kills) {
    const LongRun run(settings);
    run.scratch.copy(begun.folder, "out");
    status = run_process(failing(fmt::format("any {} 0", kills + 1), "checkpoint-") + launcher(0) +
                         run.arguments({"max_steps=2"}))
                 .status;
    const Exit again = run.start(0);
    INFO("killed at call " << kills + 1 << ", and then:\n" << again.output);
    CHECK(occurrences(again.output, "resuming") == 1);
    CHECK(occurrences(again.output, "damaged") == 0);
    CHECK(run.outcome() == expected);
    CHECK(run.checkpoints() == Words{"3"});
  }
  CHECK(kills > 50);
}

TEST_CASE("a full disk or a failed call on one rank ends all and spares the only checkpoint") {
  const Words settings{"zero_optimization.stage=3", "save_steps=2", "save_total_limit=1",
                       GENERATE("save_in_background=true", "save_in_background=false")};
  const LongRun run(settings);
  run.run_to(2, 3);
  const auto check = [&](const char* rank, const std::string& fault, const char* path, const std::string& cause) {
    const Exit exit = run_process(failing(fault, path, rank) + launcher(3) + run.arguments());
    CHECK(exit.status == 1);
    CHECK(occurrences(exit.output, "error: ") == 1);
    check_mentions(exit.output, {"step 4 could not be saved", cause});
    CHECK(run.checkpoints() == Words{"2"});
  };
  check("1", fmt::format("pwrite 9 {}", ENOSPC), "rank-", "rank-00001.safetensors: cannot write: No space left");
  check("2", fmt::format("fsync 1 {}", EIO), "rank-", "cannot sync");
  check("1", fmt::format("close 1 {}", EDQUOT), "rank-", "cannot close");
  check("0", fmt::format("pwrite 1 {}", ENOSPC), "manifest", "No space left");
  check("0", fmt::format("rename 3 {}", EIO), "checkpoint-4", "checkpoint-4.partial: cannot rename");
  CHECK(run.run(3).outcome() == LongRun(settings).run(3).outcome());
}

TEST_CASE("a failed read or write of the disk tier ends all, and spares the only checkpoint") {
  const Scratch disk;
  const Words settings{"zero_optimization.stage=3",
                       "save_steps=2",
                       "save_total_limit=1",
                       "zero_optimization.offload_optimizer.device=nvme",
                       "zero_optimization.offload_param.device=nvme",
                       "zero_optimization.offload_param.nvme_path=" + disk.path().string()};
  const LongRun run(settings);
  run.run_to(2, 2);
  // The first read of all is that of a page which is written in part.
  for (const auto& [call, action] :
       {std::pair{"pread 1", "a read"}, {"pread 150", "a read"}, {"pwrite 50", "a write"}}) {
    const Exit exit = run_process(failing(fmt::format("{} {}", call, EIO), disk.path(), "1") + launcher(2) +
                                  run.arguments({"save_steps=0"}));
    CHECK(exit.status == 1);
    check_mentions(exit.output, {action, "nvme_path", "Input/output error", "resumes from the newest"});
    CHECK(run.checkpoints() == Words{"2"});
    CHECK(is_empty(disk.path()));
  }
  CHECK(run.run(2).outcome() == LongRun(settings).run(2).outcome());
}

TEST_CASE("any flipped or missing byte of a checkpoint is found") {
  const Scratch scratch;
  const Path folder = scratch.copy(fixtures() / "checkpoint-v1", "checkpoint");
  const auto complaint = [&]() -> std::string {
    try {
      Checkpoint(folder).verify(0, 1);
      return "";
    } catch (const DamagedCheckpoint& error) {
      return error.what();
    }
  };
  REQUIRE(complaint().empty());
  std::mt19937 random(1);
  for (const Path& path : std::vector<Path>(std::filesystem::directory_iterator(folder), {})) {
    const std::string whole = text_of(path);
    for (size_t trial = 0; trial < 300; ++trial) {
      const size_t at = trial < 60 ? trial : (trial < 62 ? whole.size() - 1 : random() % whole.size());
      std::string changed = whole;
      changed[at] = static_cast<char>(changed[at] ^ 1 << random() % 8);
      scratch.write(path, changed);
      check_mentions(complaint(), {path.filename()});
      scratch.write(path, changed.erase(at, 1));
      check_mentions(complaint(), {path.filename()});
    }
    remove(path);
    check_mentions(complaint(), {path.filename()});
    scratch.write(path, whole);
  }
}

TEST_CASE("a damaged newest checkpoint is reported and the one before it used") {
  const LongRun run({"save_steps=2"});
  run.run_to(6, 2);
  resize_file(run.folder / "checkpoint-6/rank-00001.safetensors", 999);
  const Exit exit = run.start(2);
  CHECK(occurrences(exit.output, "checkpoint-6 is damaged") == 1);
  check_mentions(exit.output, {"has 999 bytes", "after step 4"});
  CHECK(run.outcome() == LongRun().run(2).outcome());
  CHECK(exists(run.folder / "earlier-1/checkpoint-6"));

  // One from a later version is not damaged, and must not be passed over.
  std::string rest = text_of(run.folder / "checkpoint-10/manifest.json").substr(46);
  rest.replace(rest.find("\"format_version\": 4"), 19, "\"format_version\": 5");
  run.scratch.write("out/checkpoint-10/manifest.json", "{\"checksum\": \"" + Hash().add(rest).digest() + rest);
  check_refused(run.start(2, {"max_steps=12"}), {"format version 5"});
  for (const char* name : {"checkpoint-8", "checkpoint-10"}) remove(run.folder / name / "manifest.json");
  check_refused(run.start(2, {"max_steps=12"}), {"every checkpoint"});
}

TEST_CASE("a signal at one rank makes all save and exit with 75") {
  const LongRun run(endless());
  const std::string signal = GENERATE("TERM", "INT", "USR1");
  const Exit exit = run_process(with_prelude(3, signal_at(run, "eval_loss", signal)) + run.arguments());
  INFO(exit.output);
  REQUIRE(exit.status == 75);
  const int step = lines_of(run.folder / "metrics.jsonl").back().at("step");
  CHECK(exists(run.folder / fmt::format("checkpoint-{}", step)));
  CHECK_FALSE(exists(run.folder / "final"));
  const Words end{fmt::format("max_steps={}", step + 3)};
  CHECK(run.run(3, end).outcome() == LongRun(endless()).run(3, end).outcome());
}

TEST_CASE("a signal cuts an evaluation short and it is made again") {
  const Scratch scratch;
  const Words settings{"max_steps=2",
                       "data.eval=" + scratch.write("long.bin", bytes_of(std::vector<uint16_t>(40'000, 1))).string()};
  const LongRun run(settings);
  CHECK(run_process(with_prelude(2, signal_at(run, "loss", "USR1")) + run.arguments()).status == 75);
  CHECK(lines_of(run.folder / "metrics.jsonl").size() == 1);
  CHECK(run.run(2).outcome() == LongRun(settings).run(2).outcome());
}

TEST_CASE("save_minutes saves by time") {
  const LongRun run({"save_steps=0", "save_total_limit=3"});
  CHECK(run.run(2, {"save_minutes=1e-9"}).checkpoints() == Words{"10", "8", "9"});
  CHECK(LongRun({"save_minutes=60"}).run(0).checkpoints() == Words{"10"});
  CHECK(LongRun({"save_steps=0"}).run(0).checkpoints().empty());
}

TEST_CASE("time that all ranks spend suspended is no stall") {
  const LongRun run(endless());
  // Rank 1 stops first and goes on last, so the others are suspended while they wait for it.
  const std::string prelude = fmt::format(
      "(until grep -qs loss '{}'; do sleep 0.02; done; kill -STOP $$; sleep 0.3; others=$(pgrep -P $PPID | grep -vx "
      "$$); kill -STOP $others; sleep 4; "
      "kill -CONT $others; sleep 0.3; kill -CONT $$; sleep 0.5; kill -USR1 $$) & :",
      (run.folder / "metrics.jsonl").string());
  const Exit exit = run_process(with_prelude(2, prelude) + run.arguments({"stall_timeout=3"}));
  INFO(exit.output);
  CHECK(exit.status == 75);
}

TEST_CASE("a dead or stalled or starved rank ends the job") {
  const auto check = [](const char* signal, const std::string& cause) {
    const LongRun run(endless());
    const Exit exit = run_process(with_prelude(3, signal_at(run, "loss", signal)) + run.arguments({"stall_timeout=3"}));
    CHECK(exit.status == (signal == std::string("STOP") ? 1 : 137));
    check_mentions(exit.output, {cause});
    CHECK(occurrences(exit.output, "no answer from rank 1 in") == occurrences(exit.output, "no answer from"));
  };
  check("STOP", "rank 1 in 3 s (stall_timeout)");
  check("KILL", "rank 1");

  const Words large{"model=null", R"(model={"n_layer": 4, "n_positions": 16, "vocab_size": 101})"};
  const Exit starved = run_process(with_prelude(3, "ulimit -d 300000") + LongRun().arguments(large));
  CHECK(starved.status == 1);
  check_mentions(starved.output, {"cannot allocate", "rank 1"});
}

TEST_CASE("a stall is blamed on the rank whose disk hangs, and not on those that wait for it") {
  const Scratch disk;
  const LongRun run({"zero_optimization.stage=3", "zero_optimization.offload_param.device=nvme",
                     "zero_optimization.offload_param.nvme_path=" + disk.path().string(), "stall_timeout=3"});
  // Collectives across hosts have two levels, so some ranks wait for rank 1 only through others.
  const Exit exit =
      run_process(failing("pwrite 50 -1", disk.path(), "1") + launcher_on_hosts("aabbcc") + run.arguments());
  INFO(exit.output);
  CHECK(exit.status == 1);
  CHECK(occurrences(exit.output, "no answer from") > 0);
  CHECK(occurrences(exit.output, "no answer from rank 1 in 3 s") == occurrences(exit.output, "no answer from"));
}

TEST_CASE("ranks that see other settings or data or folders are refused") {
  const LongRun run;
  const auto odd = [&](const std::string& assignment, const Words& more = {}) {
    return run_process(with_prelude(3, fmt::format(R"(set -- "$@" --set '{}')", assignment)) + run.arguments(more));
  };
  check_refused(odd("optimizer.params.lr=0.1"), {"rank 1 differs", "optimizer.params.lr is 0.1"});
  check_refused(odd("save_steps=3"), {"save_steps"});
  std::string ids = text_of(fixtures() / "tied/train.bin");
  ids[500] ^= 1;
  check_refused(odd("data.train=" + run.scratch.write("changed.bin", ids).string()),
                {"rank 1", "data.train gives other tokens"});
  CHECK_FALSE(exists(run.folder));

  const std::string elsewhere = "output_dir=" + (run.scratch / "elsewhere").string();
  check_refused(odd(elsewhere), {"rank 1 does not see", "set save_steps to 0"});
  check_mentions(odd(elsewhere, {"save_steps=0"}).output, {"Trained 10 steps"});
}

}  // namespace shardwise
