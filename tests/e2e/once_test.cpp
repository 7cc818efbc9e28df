// That costly work is not repeated, by a log of the program's calls into the C library.
#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

std::string calls_of(const LongRun& run, const Words& more) {
  const Scratch scratch;
  const Words logged{"LD_PRELOAD=" CALL_LOG, "CALL_LOG=" + (scratch / "calls").string()};
  require_success(run_process(logged + launcher(0) + run.arguments(more)));
  return text_of(scratch / "calls");
}

}  // namespace

TEST_CASE("a save reads back none of its state, and a resume reads the earlier config once") {
  const LongRun run({"strategy=auto"});
  const std::string saving = calls_of(run, {"max_steps=2"});
  CHECK(exists(run.folder / "checkpoint-2/rank-00000.safetensors"));
  CHECK(occurrences(saving, "rank-00000.safetensors") == 0);
  // Otherwise these are put aside, with a copy of the config.
  for (const char* name : {"final", "summary.json"}) remove_all(run.folder / name);
  const std::string resuming = calls_of(run, {"max_steps=3"});
  CHECK(occurrences(resuming, "checkpoint-2/rank-00000.safetensors") > 0);
  CHECK(occurrences(resuming, "resolved_config.json\n") == 1);
}

}  // namespace shardwise
